// What decoding and truncation spend time on, in fp32. `native.py` compiles this and checks every argument.
// A row's result does not depend on the other rows, nor on the number of threads.

#include <math.h>
#include <omp.h>
#include <stdint.h>
#include <string.h>

// LANES, the floats in a vector, is given to the compiler.
#define ROWS 16
#define FEATURES (LANES == 16 ? 8 : 6)  // a block of FEATURES x ROWS sums stays in registers
#define VECTORS (ROWS / LANES)
#define KEYS 32      // per block of the softmax
#define CHAINS 8     // dot products under way at once, which hides their latency
#define RELATIVES 4  // rows that take each block of keys in turn
#define INLINED static inline __attribute__((always_inline))  // so that a usual width is a constant
#define UNROLLED _Pragma("GCC unroll 16")

typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t mask __attribute__((vector_size(4 * LANES)));

// glibc's `expf` for a whole vector, by its name in the x86 vector ABI.
#if LANES == 16
#define EXP _ZGVeN16v_expf
#else
#define EXP _ZGVdN8v_expf
#endif
vec EXP(vec);

static inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

static inline vec higher(vec a, vec b) { return (vec)(((a > b) & (mask)a) | (~(a > b) & (mask)b)); }

static inline float total(vec lanes) {
  typedef float quad __attribute__((vector_size(16)));
  union { vec whole; quad parts[LANES / 4]; } split = {lanes};
  quad sum = split.parts[0];
  UNROLLED for (int part = 1; part < LANES / 4; part++) sum += split.parts[part];
  return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

static inline float dot(const float *a, const float *b, int64_t width) {
  vec sum = {0};
  UNROLLED for (int64_t k = 0; k < width; k += LANES) sum += *(const vec *)(a + k) * *(const vec *)(b + k);
  return total(sum);
}

// hidden and out [rows, width], which may be the same
void rms_norm(const float *hidden, const float *weight, float *out, int64_t rows, int64_t width, float eps) {
  for (; rows--; hidden += width, out += width) {
    float scale = 1 / sqrtf(dot(hidden, hidden, width) / width + eps);
    for (int64_t k = 0; k < width; k++) out[k] = hidden[k] * scale * weight[k];
  }
}

typedef struct {
  const float *weight, *bias;  // there may be no bias
  int64_t features, width;
} Linear;

// out [rows, features] = input [rows, width] x weight [features, width]^T + bias. `columns` is room for `input`, in
// whole blocks of rows. At a few rows, fetching the weights takes as long as multiplying them, and the libraries do one
// after the other. Here the next block of weights arrives while this one is multiplied.
void linear(const Linear *layer, const float *input, float *out, float *columns, int64_t rows, int64_t threads) {
  const float *weight = layer->weight, *bias = layer->bias;
  int64_t features = layer->features, width = layer->width, blocks = (rows + ROWS - 1) / ROWS;
#pragma omp parallel num_threads(threads)
  {
#pragma omp for collapse(2)
    for (int64_t block = 0; block < blocks; block++)
      for (int64_t k = 0; k < width; k++)
        for (int64_t r = 0, row = block * ROWS; r < ROWS; r++, row++)
          columns[(block * width + k) * ROWS + r] = row < rows ? input[row * width + k] : 0;
#pragma omp for nowait
    for (int64_t first = 0; first < features; first += FEATURES) {
      int64_t start = smaller(first, features - FEATURES);  // the last block overlaps the one before
      const float *w = weight + start * width;
      for (int64_t block = 0; block < blocks; block++) {
        const vec *x = (const vec *)(columns + block * width * ROWS);
        vec sums[FEATURES][VECTORS] = {0};
        for (int64_t k = 0; k < width; k++) {
          __builtin_prefetch(w + (width + k) * FEATURES, 0, 2);
          UNROLLED for (int f = 0; f < FEATURES; f++)
            UNROLLED for (int v = 0; v < VECTORS; v++) sums[f][v] += w[f * width + k] * x[k * VECTORS + v];
        }
        float done[FEATURES][ROWS];
        UNROLLED for (int f = 0; f < FEATURES; f++)
          UNROLLED for (int v = 0; v < VECTORS; v++) ((vec *)done[f])[v] = sums[f][v] + (bias ? bias[start + f] : 0);
        for (int64_t r = 0; r < smaller(ROWS, rows - block * ROWS); r++)
          for (int64_t f = first - start; f < FEATURES; f++)
            out[(block * ROWS + r) * features + start + f] = done[f][r];
      }
    }
  }
}

// One query's attention to the keys so far. Its weighted values, not yet divided by `mass`, are in the output.
typedef struct {
  float highest, mass;
} Softmax;

// Takes in `count` more keys and values. `offsets` is filled up to KEYS with repeats.
INLINED void attend_block(const vec *query, const float *keys, const float *values, vec *out, Softmax *softmax,
                          const int64_t *offsets, int64_t count, int64_t vectors, float scale) {
  float weights[KEYS];
  for (int first = 0; first < KEYS; first += CHAINS) {
    vec dots[CHAINS] = {0};
    UNROLLED for (int64_t v = 0; v < vectors; v++)
      UNROLLED for (int j = 0; j < CHAINS; j++) dots[j] += query[v] * ((const vec *)(keys + offsets[first + j]))[v];
    UNROLLED for (int j = 0; j < CHAINS; j++) weights[first + j] = total(dots[j]);
  }
  vec *lanes = (vec *)weights, tops = (vec){0} + softmax->highest, added = {0};
  UNROLLED for (int v = 0; v < KEYS / LANES; v++) tops = higher(lanes[v] *= scale, tops);
  float top = tops[0];
  UNROLLED for (int lane = 1; lane < LANES; lane++) top = tops[lane] > top ? tops[lane] : top;
  UNROLLED for (int v = 0; v < KEYS / LANES; v++) lanes[v] = EXP(lanes[v] - top);
  for (int64_t j = count; j < KEYS; j++) weights[j] = 0;
  UNROLLED for (int v = 0; v < KEYS / LANES; v++) added += lanes[v];
  float decay = top == softmax->highest ? 1 : expf(softmax->highest - top);
  *softmax = (Softmax){top, softmax->mass * decay + total(added)};
  vec sums[vectors];
  UNROLLED for (int64_t v = 0; v < vectors; v++) sums[v] = out[v] * decay;
  for (int64_t j = 0; j < count; j++)
    UNROLLED for (int64_t v = 0; v < vectors; v++) sums[v] += weights[j] * ((const vec *)(values + offsets[j]))[v];
  UNROLLED for (int64_t v = 0; v < vectors; v++) out[v] = sums[v];
}

// Some rows under one key head, a block of keys at a time: what they share is fetched once, and then lies in the cache.
INLINED void attend_rows(const float *query, const float *keys, const float *values, float *out, const int64_t *slots,
                         const int64_t *bounds, int64_t rows, int64_t key_heads, int64_t fold, int64_t width,
                         int64_t window, float scale) {
  Softmax softmax[rows][fold];
  int64_t lengths[rows], longest = 0, slot_size = key_heads * width, row_size = fold * slot_size;
  for (int64_t row = 0; row < rows; row++) {
    lengths[row] = smaller(window, bounds[row + 1] - bounds[row]);
    longest = lengths[row] > longest ? lengths[row] : longest;
    for (int64_t head = 0; head < fold; head++) softmax[row][head] = (Softmax){-INFINITY, 0};
    memset(out + row * row_size, 0, fold * width * sizeof *out);
  }
  for (int64_t first = 0; first < longest; first += KEYS)
    for (int64_t row = 0; row < rows; row++) {
      int64_t left = lengths[row] - first, count = smaller(KEYS, left), offsets[KEYS];
      if (left <= 0) continue;
      const int64_t *block = slots + bounds[row + 1] - left;
      for (int64_t j = 0; j < KEYS; j++) offsets[j] = block[smaller(j, count - 1)] * slot_size;
      for (int64_t head = 0, at = row * row_size; head < fold; head++, at += width) {
        // Slots are scattered, so the processor cannot guess the next block's. Each head asks for a part of them.
        for (int64_t j = KEYS + head; j < smaller(2 * KEYS, left); j += fold)
          UNROLLED for (int64_t k = 0; k < width; k += 16) {
            __builtin_prefetch(keys + block[j] * slot_size + k, 0, 2);
            __builtin_prefetch(values + block[j] * slot_size + k, 0, 2);
          }
        attend_block((const vec *)(query + at), keys, values, (vec *)(out + at), &softmax[row][head], offsets, count,
                     width / LANES, scale);
      }
    }
  for (int64_t row = 0; row < rows; row++)
    for (int64_t head = 0, at = row * row_size; head < fold; head++, at += width)
      for (int64_t k = 0; k < width; k += LANES) *(vec *)(out + at + k) /= softmax[row][head].mass;
}

// query and out [rows, key_heads * fold, width]; keys and values [slots, key_heads, width]. Row r sees the last
// `window` of slots[bounds[r] : bounds[r + 1]], where they lie: nothing is gathered, and nothing masked.
void attend(const float *query, float *out, const float *keys, const float *values, const int64_t *slots,
            const int64_t *bounds, int64_t rows, int64_t key_heads, int64_t fold, int64_t width, int64_t window,
            int64_t threads, float scale) {
  int64_t together = rows * key_heads >= RELATIVES * threads ? RELATIVES : 1;  // or threads would stand idle
#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(threads)
  for (int64_t head = 0; head < key_heads; head++)
    for (int64_t row = 0; row < rows; row += together) {
      int64_t at = (row * key_heads + head) * fold * width;
#define ATTEND(WIDTH)                                                                                \
  attend_rows(query + at, keys + head * width, values + head * width, out + at, slots, bounds + row, \
              smaller(together, rows - row), key_heads, fold, WIDTH, window, scale)
      if (width == 64) ATTEND(64);
      else if (width == 128) ATTEND(128);
      else ATTEND(width);
    }
}

typedef struct {
  const float *weight;  // null where a model has no such norm
  float eps;
} Norm;

typedef struct {
  Linear query_key_value, mix, gate_up, down;
  Norm before_attention, of_query, of_key, before_mlp;
  int64_t key_heads, fold, head_width, window;
  float scale;
} Block;

// The norm and the rotary embedding of one token's heads. heads and out [count, width]; cos and sin [width]
static void rotate(float *heads, Norm norm, const float *cos, const float *sin, float *out, int64_t count,
                   int64_t width) {
  if (norm.weight) rms_norm(heads, norm.weight, heads, count, width, norm.eps);
  for (int64_t half = width / 2; count--; heads += width, out += width)
#pragma omp simd
    for (int64_t k = 0; k < half; k++) {
      out[k] = heads[k] * cos[k] - heads[half + k] * sin[k];
      out[half + k] = heads[half + k] * cos[half + k] + heads[k] * sin[half + k];
    }
}

static void add(float *to, const float *from, int64_t count) {
  for (int64_t k = 0; k < count; k += LANES) *(vec *)(to + k) += *(const vec *)(from + k);
}

// A Llama block on the last token of each path, whose keys and values it also writes. hidden and out [rows, width];
// cos and sin [rows, head_width]; the cache as for `attend`. `room` is three parts of `part` floats, each enough for
// any layer's input or output in whole blocks of rows.
void decode_block(const Block *block, const float *hidden, const float *cos, const float *sin, float *out,
                  float *room, float *keys, float *values, const int64_t *slots, const int64_t *bounds, int64_t rows,
                  int64_t part, int64_t threads) {
  int64_t width = block->query_key_value.width, inner = block->down.width, head_width = block->head_width;
  int64_t key_heads = block->key_heads, key_size = key_heads * head_width, query_size = block->fold * key_size;
  float *input = room, *output = room + part, *columns = room + 2 * part;

  rms_norm(hidden, block->before_attention.weight, input, rows, width, block->before_attention.eps);
  linear(&block->query_key_value, input, output, columns, rows, threads);
  for (int64_t row = 0; row < rows; row++) {
    float *query = output + row * (query_size + 2 * key_size), *key = query + query_size;
    const float *row_cos = cos + row * head_width, *row_sin = sin + row * head_width;
    int64_t at = slots[bounds[row + 1] - 1] * key_size;
    rotate(query, block->of_query, row_cos, row_sin, input + row * query_size, block->fold * key_heads, head_width);
    rotate(key, block->of_key, row_cos, row_sin, keys + at, key_heads, head_width);
    memcpy(values + at, key + key_size, key_size * sizeof *values);
  }
  attend(input, output, keys, values, slots, bounds, rows, key_heads, block->fold, head_width, block->window, threads,
         block->scale);
  linear(&block->mix, output, out, columns, rows, threads);
  add(out, hidden, rows * width);

  rms_norm(out, block->before_mlp.weight, input, rows, width, block->before_mlp.eps);
  linear(&block->gate_up, input, output, columns, rows, threads);
#pragma omp parallel for num_threads(threads)
  for (int64_t row = 0; row < rows; row++)
    for (int64_t k = 0; k < inner; k += LANES) {
      vec gate = *(vec *)(output + 2 * row * inner + k), up = *(vec *)(output + (2 * row + 1) * inner + k);
      *(vec *)(input + row * inner + k) = gate / (1 + EXP(-gate)) * up;
    }
  linear(&block->down, input, output, columns, rows, threads);
  add(out, output, rows * width);
}

// Positive floats are ordered as their bits are, so the cut of top-k or top-p is found a digit at a time: first the
// bin, of which there are 32 to a power of two, and then two digits among the few values in that bin.
#define DIGIT_BITS 9
#define DIGITS (1 << DIGIT_BITS)
#define BIN_SHIFT (2 * DIGIT_BITS)
#define BINS ((0x40000000 >> BIN_SHIFT) + 1)  // up to 2.0

typedef uint32_t float_bits __attribute__((may_alias));

// Sets to 0 what lies below `bin`. Writes the ascending ids of what lies in it, and returns their number.
static int64_t drop_lower_bins(float_bits *bits, int32_t *ids, int64_t width, uint32_t bin) {
  typedef int32_t eight __attribute__((vector_size(32), aligned(4), may_alias));
  typedef float eight_floats __attribute__((vector_size(32)));
  int64_t count = 0, first = 0;
  for (; first + 64 <= width; first += 64) {
    uint64_t found = 0;
    UNROLLED for (int lane = 0; lane < 64; lane += 8) {
      eight *part = (eight *)(bits + first + lane), bins = *part >> BIN_SHIFT;
      found |= (uint64_t)__builtin_ia32_movmskps256((eight_floats)(bins == (int32_t)bin)) << lane;
      *part &= bins >= (int32_t)bin;
    }
    for (; found; found &= found - 1) ids[count++] = first + __builtin_ctzll(found);
  }
  for (int64_t id = first; id < width; id++) {
    if (bits[id] >> BIN_SHIFT == bin) ids[count++] = id;
    if (bits[id] >> BIN_SHIFT < bin) bits[id] = 0;
  }
  return count;
}

// A token weighs its probability under top-p, and 1 under top-k. The values of a bin share an exponent, so their sum in
// double precision is exact in any order. `ids` is room for `width` numbers.
INLINED void keep_in_row(float *values, int32_t *ids, int64_t width, double amount, int by_mass) {
  float_bits *bits = (float_bits *)values;
  double bins[BINS + 1] = {0}, whole = 0;
#pragma GCC unroll 4
  for (int64_t id = 0; id < width; id++) bins[smaller(bits[id] >> BIN_SHIFT, BINS)] += by_mass ? values[id] : 1;
  if (bins[BINS] != 0) return;  // The row is not finite, which the caller must still see.
  for (int bin = BINS - 1; by_mass && bin >= 0; bin--) whole += bins[bin];
  double wanted = by_mass ? amount * whole : amount, above = 0, within = 0;
  uint32_t least = BINS - 1;
  while (least && above + bins[least] < wanted) above += bins[least--];

  int64_t candidates = drop_lower_bins(bits, ids, width, least);
  for (int shift = DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
    double digits[DIGITS] = {0};
    for (int64_t k = 0; k < candidates; k++) {
      uint32_t prefix = bits[ids[k]] >> shift;
      if (prefix >> DIGIT_BITS == least) digits[prefix % DIGITS] += by_mass ? values[ids[k]] : 1;
    }
    uint32_t digit = DIGITS - 1;
    while (digit && above + (within + digits[digit]) < wanted) within += digits[digit--];
    least = least << DIGIT_BITS | digit;
  }

  // Of the values that lie on the cut, the lowest ids are taken.
  for (int64_t k = 0; k < candidates; k++) {
    if (bits[ids[k]] > least) continue;
    if (bits[ids[k]] == least && above + within < wanted) within += by_mass ? values[ids[k]] : 1;
    else values[ids[k]] = 0;
  }
}

// In `count` rows of probs [any, width], sets all but the likeliest to 0. A row's amount is the share of its mass to
// keep, or else the number of tokens. room [threads, width]
void keep_likeliest(float *probs, const int64_t *rows, const double *amounts, int32_t *room, int64_t count,
                    int64_t width, int64_t by_mass, int64_t threads) {
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (int64_t k = 0; k < count; k++) {
    int32_t *ids = room + omp_get_thread_num() * width;
    if (by_mass) keep_in_row(probs + rows[k] * width, ids, width, amounts[k], 1);
    else keep_in_row(probs + rows[k] * width, ids, width, amounts[k], 0);
  }
}
