// CPU kernels for a decoding step, in fp32: RMS norm, a linear layer, attention over the KV cache, a whole decoder
// block, and top-k and top-p truncation.
//
// `native.py` compiles this file with gcc, calls it through ctypes, and checks every argument, so nothing is checked
// here. A row is one token of one sequence. Its result depends neither on the other rows nor on the number of threads,
// so a sample does not change with the batch that it is decoded in.

#include <math.h>
#include <omp.h>
#include <stdint.h>
#include <string.h>

// ---------------------------------------------------------------------------------------------------------------------
// Vectors
// ---------------------------------------------------------------------------------------------------------------------

// The compiler's command line defines LANES, the number of floats in a vector: 8 for AVX2, and 16 for AVX-512.
typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t vec_mask __attribute__((vector_size(4 * LANES)));

// Forced inlining lets the compiler specialise a function for each constant argument that it is called with.
#define INLINED static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

// VEC_EXP is glibc's `expf` for a whole vector, under its name in the x86 vector ABI.
#if LANES == 16
#define VEC_EXP _ZGVeN16v_expf
#else
#define VEC_EXP _ZGVdN8v_expf
#endif
vec VEC_EXP(vec);

static inline int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }

// Returns the larger value in each lane.
static inline vec vec_max(vec a, vec b) {
  vec_mask a_is_larger = a > b;
  return (vec)((a_is_larger & (vec_mask)a) | (~a_is_larger & (vec_mask)b));
}

// Returns the sum of a vector's lanes, always added in the same order.
static inline float vec_sum(vec lanes) {
  typedef float quad __attribute__((vector_size(16)));
  union { vec whole; quad parts[LANES / 4]; } split = {lanes};
  quad sum = split.parts[0];
  UNROLLED for (int part = 1; part < LANES / 4; part++) sum += split.parts[part];
  return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

// Returns the dot product of two arrays, whose width is a multiple of LANES.
static inline float dot(const float *a, const float *b, int64_t width) {
  vec sum = {0};
  UNROLLED for (int64_t k = 0; k < width; k += LANES) sum += *(const vec *)(a + k) * *(const vec *)(b + k);
  return vec_sum(sum);
}

// Adds one array to another in place. `count` is a multiple of LANES.
static void add(float *to, const float *from, int64_t count) {
  for (int64_t k = 0; k < count; k += LANES) *(vec *)(to + k) += *(const vec *)(from + k);
}

// ---------------------------------------------------------------------------------------------------------------------
// RMS norm
// ---------------------------------------------------------------------------------------------------------------------

// Normalises each row of hidden [rows, width] into `out`, which may be the same array.
void rms_norm(const float *hidden, const float *weight, float *out, int64_t rows, int64_t width, float eps) {
  for (; rows--; hidden += width, out += width) {
    float inverse_rms = 1 / sqrtf(dot(hidden, hidden, width) / width + eps);
    for (int64_t k = 0; k < width; k++) out[k] = hidden[k] * inverse_rms * weight[k];
  }
}

// ---------------------------------------------------------------------------------------------------------------------
// Linear layer
// ---------------------------------------------------------------------------------------------------------------------

// The output is computed in tiles of TILE_FEATURES x TILE_ROWS sums, which is as many as fit in the registers.
#define TILE_ROWS 16  // This is BLOCK in native.py.
#define TILE_FEATURES (LANES == 16 ? 8 : 6)
#define TILE_VECTORS (TILE_ROWS / LANES)

// native.py mirrors this struct, and `Norm` and `Block` below.
typedef struct {
  const float *weight;  // [features, width]
  const float *bias;    // [features], or null
  int64_t features;
  int64_t width;
} Linear;

// Computes out [rows, features] = input [rows, width] x weight^T + bias. `transposed` is scratch space for a copy of
// the input, with its rows rounded up to a multiple of TILE_ROWS.
//
// With only a few rows, fetching the weights from memory takes as long as multiplying them. The matmul libraries do one
// after the other. This kernel prefetches the next tile's weights while it multiplies the present ones.
void linear(const Linear *layer, const float *input, float *out, float *transposed, int64_t rows, int64_t threads) {
  const float *weight = layer->weight;
  const float *bias = layer->bias;
  int64_t features = layer->features;
  int64_t width = layer->width;
  int64_t blocks = (rows + TILE_ROWS - 1) / TILE_ROWS;
#pragma omp parallel num_threads(threads)
  {
    // Each block of rows is transposed, so that one vector holds the same input feature of several rows.
#pragma omp for collapse(2)
    for (int64_t block = 0; block < blocks; block++)
      for (int64_t k = 0; k < width; k++)
        for (int64_t r = 0, row = block * TILE_ROWS; r < TILE_ROWS; r++, row++)
          transposed[(block * width + k) * TILE_ROWS + r] = row < rows ? input[row * width + k] : 0;

#pragma omp for nowait
    for (int64_t first = 0; first < features; first += TILE_FEATURES) {
      // The last tile is moved back to fit, and may overlap the one before. It writes only from `first` on.
      int64_t start = min(first, features - TILE_FEATURES);
      const float *w = weight + start * width;
      for (int64_t block = 0; block < blocks; block++) {
        const vec *x = (const vec *)(transposed + block * width * TILE_ROWS);
        vec sums[TILE_FEATURES][TILE_VECTORS] = {0};
        for (int64_t k = 0; k < width; k++) {
          __builtin_prefetch(w + (width + k) * TILE_FEATURES, 0, 2);
          UNROLLED for (int f = 0; f < TILE_FEATURES; f++)
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++) sums[f][v] += w[f * width + k] * x[k * TILE_VECTORS + v];
        }
        float tile[TILE_FEATURES][TILE_ROWS];
        UNROLLED for (int f = 0; f < TILE_FEATURES; f++)
          UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
            ((vec *)tile[f])[v] = sums[f][v] + (bias ? bias[start + f] : 0);
        for (int64_t r = 0; r < min(TILE_ROWS, rows - block * TILE_ROWS); r++)
          for (int64_t f = first - start; f < TILE_FEATURES; f++)
            out[(block * TILE_ROWS + r) * features + start + f] = tile[f][r];
      }
    }
  }
}

// ---------------------------------------------------------------------------------------------------------------------
// Attention over the KV cache
// ---------------------------------------------------------------------------------------------------------------------

#define BLOCK_KEYS 32    // The softmax takes in this many keys at a time.
#define DOTS_AT_ONCE 8   // This many dot products are interleaved, which hides the latency of each.
#define ROWS_TOGETHER 4  // This many neighbouring rows, which often share a prefix, go through the keys side by side.

// The state of one query's online softmax, as in FlashAttention. The weighted sum of the values is in the output, and
// is divided by `sum` at the end.
typedef struct {
  float max;  // This is the highest score so far.
  float sum;  // This is the sum of exp(score - max) so far.
} Softmax;

// Adds `count` more keys and values to one query's attention. `offsets` holds their places in the cache, and is padded
// to BLOCK_KEYS with repeats of the last one. `vectors` is the size of a head, in vectors.
INLINED void attend_block(const vec *query, const float *keys, const float *values, vec *out, Softmax *softmax,
                          const int64_t *offsets, int64_t count, int64_t vectors, float scale) {
  // `weights` first holds the scores, and then their exponentials.
  float weights[BLOCK_KEYS];
  vec *weight_vectors = (vec *)weights;
  for (int first = 0; first < BLOCK_KEYS; first += DOTS_AT_ONCE) {
    vec dots[DOTS_AT_ONCE] = {0};
    UNROLLED for (int64_t v = 0; v < vectors; v++)
      UNROLLED for (int j = 0; j < DOTS_AT_ONCE; j++)
        dots[j] += query[v] * ((const vec *)(keys + offsets[first + j]))[v];
    UNROLLED for (int j = 0; j < DOTS_AT_ONCE; j++) weights[first + j] = vec_sum(dots[j]);
  }

  // Scale the scores, and find the new maximum.
  vec lane_max = (vec){0} + softmax->max;
  UNROLLED for (int v = 0; v < BLOCK_KEYS / LANES; v++) {
    weight_vectors[v] *= scale;
    lane_max = vec_max(weight_vectors[v], lane_max);
  }
  float max = lane_max[0];
  UNROLLED for (int lane = 1; lane < LANES; lane++) max = lane_max[lane] > max ? lane_max[lane] : max;

  // Exponentiate the scores, and give the padding no weight.
  UNROLLED for (int v = 0; v < BLOCK_KEYS / LANES; v++) weight_vectors[v] = VEC_EXP(weight_vectors[v] - max);
  for (int64_t j = count; j < BLOCK_KEYS; j++) weights[j] = 0;
  vec block_sum = {0};
  UNROLLED for (int v = 0; v < BLOCK_KEYS / LANES; v++) block_sum += weight_vectors[v];

  // Rescale the earlier sums to the new maximum, and add this block to them.
  float rescale = max == softmax->max ? 1 : expf(softmax->max - max);
  *softmax = (Softmax){max, softmax->sum * rescale + vec_sum(block_sum)};
  vec sums[vectors];
  UNROLLED for (int64_t v = 0; v < vectors; v++) sums[v] = out[v] * rescale;
  for (int64_t j = 0; j < count; j++)
    UNROLLED for (int64_t v = 0; v < vectors; v++) sums[v] += weights[j] * ((const vec *)(values + offsets[j]))[v];
  UNROLLED for (int64_t v = 0; v < vectors; v++) out[v] = sums[v];
}

// Computes the attention of a few rows, for the `group_size` query heads that share one key-value head. The rows take
// each block of keys in turn, so keys that they share are fetched from memory once and then found in the CPU's cache.
INLINED void attend_rows(const float *query, const float *keys, const float *values, float *out, const int64_t *slots,
                         const int64_t *bounds, int64_t rows, int64_t kv_heads, int64_t group_size, int64_t head_dim,
                         int64_t window, float scale) {
  int64_t slot_size = kv_heads * head_dim;
  int64_t row_size = group_size * slot_size;
  Softmax softmax[rows][group_size];
  int64_t lengths[rows];
  int64_t longest = 0;
  for (int64_t row = 0; row < rows; row++) {
    lengths[row] = min(window, bounds[row + 1] - bounds[row]);
    longest = lengths[row] > longest ? lengths[row] : longest;
    for (int64_t head = 0; head < group_size; head++) softmax[row][head] = (Softmax){-INFINITY, 0};
    memset(out + row * row_size, 0, group_size * head_dim * sizeof *out);
  }

  for (int64_t first = 0; first < longest; first += BLOCK_KEYS)
    for (int64_t row = 0; row < rows; row++) {
      int64_t remaining = lengths[row] - first;
      if (remaining <= 0) continue;
      int64_t count = min(BLOCK_KEYS, remaining);
      const int64_t *block_slots = slots + bounds[row + 1] - remaining;
      int64_t offsets[BLOCK_KEYS];
      for (int64_t j = 0; j < BLOCK_KEYS; j++) offsets[j] = block_slots[min(j, count - 1)] * slot_size;
      for (int64_t head = 0, at = row * row_size; head < group_size; head++, at += head_dim) {
        // Slots are scattered, so the processor cannot predict the next block's. Each head prefetches its share of
        // them, one cache line of 16 floats at a time.
        for (int64_t j = BLOCK_KEYS + head; j < min(2 * BLOCK_KEYS, remaining); j += group_size)
          UNROLLED for (int64_t k = 0; k < head_dim; k += 16) {
            __builtin_prefetch(keys + block_slots[j] * slot_size + k, 0, 2);
            __builtin_prefetch(values + block_slots[j] * slot_size + k, 0, 2);
          }
        attend_block((const vec *)(query + at), keys, values, (vec *)(out + at), &softmax[row][head], offsets, count,
                     head_dim / LANES, scale);
      }
    }

  for (int64_t row = 0; row < rows; row++)
    for (int64_t head = 0, at = row * row_size; head < group_size; head++, at += head_dim)
      for (int64_t k = 0; k < head_dim; k += LANES) *(vec *)(out + at + k) /= softmax[row][head].sum;
}

// Computes the attention of each row's query to its sequence in the KV cache.
//
// `query` and `out` are [rows, kv_heads * group_size, head_dim], and `keys` and `values` are
// [capacity, kv_heads, head_dim]. Row r attends to the last `window` of slots[bounds[r] : bounds[r + 1]]. Those slots
// are read in place, with no gather and no mask.
void attend(const float *query, float *out, const float *keys, const float *values, const int64_t *slots,
            const int64_t *bounds, int64_t rows, int64_t kv_heads, int64_t group_size, int64_t head_dim, int64_t window,
            int64_t threads, float scale) {
  // Rows go together only if that leaves a task for every thread.
  int64_t together = rows * kv_heads >= ROWS_TOGETHER * threads ? ROWS_TOGETHER : 1;
#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(threads)
  for (int64_t head = 0; head < kv_heads; head++)
    for (int64_t row = 0; row < rows; row += together) {
      int64_t at = (row * kv_heads + head) * group_size * head_dim;
      // The usual sizes of a head are passed as constants, so that the loops over them are fully unrolled.
#define ATTEND(HEAD_DIM)                                                                                   \
  attend_rows(query + at, keys + head * head_dim, values + head * head_dim, out + at, slots, bounds + row, \
              min(together, rows - row), kv_heads, group_size, HEAD_DIM, window, scale)
      if (head_dim == 64) ATTEND(64);
      else if (head_dim == 128) ATTEND(128);
      else ATTEND(head_dim);
    }
}

// ---------------------------------------------------------------------------------------------------------------------
// A whole decoder block
// ---------------------------------------------------------------------------------------------------------------------

typedef struct {
  const float *weight;  // This is null if the model has no such norm.
  float eps;
} Norm;

// A decoder block in the style of Llama. The layers that read the same input are stacked into one.
typedef struct {
  Linear qkv_proj, o_proj, gate_up_proj, down_proj;
  Norm input_norm, q_norm, k_norm, post_attention_norm;
  int64_t kv_heads;
  int64_t group_size;  // This many query heads share one key-value head.
  int64_t head_dim;
  int64_t window;
  float scale;
} Block;

// Applies the norm, if there is one, and then the rotary embedding to one token's query or key heads.
// `heads` and `out` are [count, head_dim], and `heads` is overwritten. `cos` and `sin` are [head_dim].
static void norm_and_rotate(float *heads, Norm norm, const float *cos, const float *sin, float *out, int64_t count,
                            int64_t head_dim) {
  if (norm.weight) rms_norm(heads, norm.weight, heads, count, head_dim, norm.eps);
  int64_t half = head_dim / 2;
  for (; count--; heads += head_dim, out += head_dim)
#pragma omp simd
    for (int64_t k = 0; k < half; k++) {
      out[k] = heads[k] * cos[k] - heads[half + k] * sin[k];
      out[half + k] = heads[half + k] * cos[half + k] + heads[k] * sin[half + k];
    }
}

// Runs a block on the newest token of each sequence, and writes that token's key and value to its last cache slot.
//
// `hidden` and `out` are [rows, width], and `cos` and `sin` are [rows, head_dim]. The cache is passed as for `attend`.
// `scratch` holds three buffers of `buffer_size` floats. Each must fit any layer's input or output, with the rows
// rounded up to a multiple of TILE_ROWS.
void decode_block(const Block *block, const float *hidden, const float *cos, const float *sin, float *out,
                  float *scratch, float *keys, float *values, const int64_t *slots, const int64_t *bounds, int64_t rows,
                  int64_t buffer_size, int64_t threads) {
  int64_t width = block->qkv_proj.width;
  int64_t mlp_width = block->down_proj.width;
  int64_t head_dim = block->head_dim;
  int64_t kv_heads = block->kv_heads;
  int64_t key_size = kv_heads * head_dim;
  int64_t query_size = block->group_size * key_size;
  float *input = scratch;
  float *output = scratch + buffer_size;
  float *transposed = scratch + 2 * buffer_size;

  // Attention: out = hidden + o_proj(attention(qkv_proj(norm(hidden)))).
  rms_norm(hidden, block->input_norm.weight, input, rows, width, block->input_norm.eps);
  linear(&block->qkv_proj, input, output, transposed, rows, threads);
  for (int64_t row = 0; row < rows; row++) {
    float *query = output + row * (query_size + 2 * key_size);
    float *key = query + query_size;
    float *value = key + key_size;
    const float *row_cos = cos + row * head_dim;
    const float *row_sin = sin + row * head_dim;
    int64_t cache_offset = slots[bounds[row + 1] - 1] * key_size;
    norm_and_rotate(query, block->q_norm, row_cos, row_sin, input + row * query_size, block->group_size * kv_heads,
                    head_dim);
    norm_and_rotate(key, block->k_norm, row_cos, row_sin, keys + cache_offset, kv_heads, head_dim);
    memcpy(values + cache_offset, value, key_size * sizeof *values);
  }
  attend(input, output, keys, values, slots, bounds, rows, kv_heads, block->group_size, head_dim, block->window,
         threads, block->scale);
  linear(&block->o_proj, output, out, transposed, rows, threads);
  add(out, hidden, rows * width);

  // MLP: out += down_proj(silu(gate) * up), where gate and up come from gate_up_proj(norm(out)).
  rms_norm(out, block->post_attention_norm.weight, input, rows, width, block->post_attention_norm.eps);
  linear(&block->gate_up_proj, input, output, transposed, rows, threads);
#pragma omp parallel for num_threads(threads)
  for (int64_t row = 0; row < rows; row++)
    for (int64_t k = 0; k < mlp_width; k += LANES) {
      vec gate = *(vec *)(output + 2 * row * mlp_width + k);
      vec up = *(vec *)(output + (2 * row + 1) * mlp_width + k);
      *(vec *)(input + row * mlp_width + k) = gate / (1 + VEC_EXP(-gate)) * up;
    }
  linear(&block->down_proj, input, output, transposed, rows, threads);
  add(out, output, rows * width);
}

// ---------------------------------------------------------------------------------------------------------------------
// Top-k and top-p
// ---------------------------------------------------------------------------------------------------------------------

// Positive floats are ordered like their bits, read as integers. So the cutoff of top-k or top-p is found by radix
// selection, without a sort. A histogram of the high bits gives the bin in which the cutoff lies; there are 32 bins for
// each power of two. Two more histograms, over only the few values in that bin, give the cutoff's two low digits.
#define DIGIT_BITS 9
#define DIGITS (1 << DIGIT_BITS)
#define BIN_SHIFT (2 * DIGIT_BITS)
#define BINS ((0x40000000 >> BIN_SHIFT) + 1)  // The bins reach up to 2.0, whose bits are 0x40000000.

typedef uint32_t float_bits __attribute__((may_alias));

// Sets the values below `bin` to 0. Writes the ids of the values in `bin` to `ids` in order, and returns their number.
static int64_t drop_lower_bins(float_bits *bits, int32_t *ids, int64_t width, uint32_t bin) {
  typedef int32_t int32x8 __attribute__((vector_size(32), aligned(4), may_alias));
  typedef float float32x8 __attribute__((vector_size(32)));
  int64_t count = 0;
  int64_t first = 0;
  for (; first + 64 <= width; first += 64) {
    uint64_t in_bin = 0;  // This has one bit for each of the next 64 values.
    UNROLLED for (int lane = 0; lane < 64; lane += 8) {
      int32x8 *part = (int32x8 *)(bits + first + lane);
      int32x8 bins = *part >> BIN_SHIFT;
      in_bin |= (uint64_t)__builtin_ia32_movmskps256((float32x8)(bins == (int32_t)bin)) << lane;
      *part &= bins >= (int32_t)bin;
    }
    for (; in_bin; in_bin &= in_bin - 1) ids[count++] = first + __builtin_ctzll(in_bin);
  }
  for (int64_t id = first; id < width; id++) {
    if (bits[id] >> BIN_SHIFT == bin) ids[count++] = id;
    if (bits[id] >> BIN_SHIFT < bin) bits[id] = 0;
  }
  return count;
}

// Truncates one row. `ids` is scratch space for `width` numbers.
//
// Each token has a weight: its probability under top-p, and 1 under top-k. Tokens are kept, likeliest first, until
// their weights add up to the wanted total. The values of one bin share an exponent, so their sum in double precision
// is exact in any order.
INLINED void keep_in_row(float *values, int32_t *ids, int64_t width, double amount, int by_mass) {
  float_bits *bits = (float_bits *)values;
  double bin_weights[BINS + 1] = {0};
#pragma GCC unroll 4
  for (int64_t id = 0; id < width; id++) bin_weights[min(bits[id] >> BIN_SHIFT, BINS)] += by_mass ? values[id] : 1;
  // The extra bin catches NaN and infinity. Such a row is left as it is, so that the caller can still detect them.
  if (bin_weights[BINS] != 0) return;

  double total_mass = 0;
  for (int bin = BINS - 1; by_mass && bin >= 0; bin--) total_mass += bin_weights[bin];
  double wanted = by_mass ? amount * total_mass : amount;

  // `cutoff` holds as many of the cutoff's high bits as are known: first its bin, and then one more digit at a time.
  uint32_t cutoff = BINS - 1;
  double kept_above_bin = 0;
  while (cutoff && kept_above_bin + bin_weights[cutoff] < wanted) kept_above_bin += bin_weights[cutoff--];
  int64_t candidates = drop_lower_bins(bits, ids, width, cutoff);

  double kept_in_bin = 0;
  for (int shift = DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
    double digit_weights[DIGITS] = {0};
    for (int64_t k = 0; k < candidates; k++) {
      uint32_t prefix = bits[ids[k]] >> shift;
      if (prefix >> DIGIT_BITS == cutoff) digit_weights[prefix % DIGITS] += by_mass ? values[ids[k]] : 1;
    }
    uint32_t digit = DIGITS - 1;
    while (digit && kept_above_bin + (kept_in_bin + digit_weights[digit]) < wanted)
      kept_in_bin += digit_weights[digit--];
    cutoff = cutoff << DIGIT_BITS | digit;
  }

  // Among the values that equal the cutoff, those with the lowest ids are kept.
  for (int64_t k = 0; k < candidates; k++) {
    if (bits[ids[k]] > cutoff) continue;
    if (bits[ids[k]] == cutoff && kept_above_bin + kept_in_bin < wanted) kept_in_bin += by_mass ? values[ids[k]] : 1;
    else values[ids[k]] = 0;
  }
}

// In the `count` given rows of probs [batch, width], sets all but the likeliest tokens to 0.
//
// With `by_mass`, each row's amount is the share of its mass to keep (top-p). Otherwise it is a number of tokens
// (top-k). `scratch` is [threads, width].
void keep_likeliest(float *probs, const int64_t *rows, const double *amounts, int32_t *scratch, int64_t count,
                    int64_t width, int64_t by_mass, int64_t threads) {
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (int64_t k = 0; k < count; k++) {
    int32_t *ids = scratch + omp_get_thread_num() * width;
    // `by_mass` is passed as a constant, so that each case is compiled without the test in its loops.
    if (by_mass) keep_in_row(probs + rows[k] * width, ids, width, amounts[k], 1);
    else keep_in_row(probs + rows[k] * width, ids, width, amounts[k], 0);
  }
}
