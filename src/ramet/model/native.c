// What a decoding step spends its time on, in fp32. `native.py` compiles this and checks every argument.
// A row's result does not depend on the other rows, nor on the number of threads.

#include <math.h>
#include <stdint.h>

// LANES, the floats in a vector, is given to the compiler.
#define ROWS 16
#define FEATURES (LANES == 16 ? 8 : 6)  // a block of FEATURES x ROWS sums stays in registers
#define VECTORS (ROWS / LANES)
#define KEYS 32  // per block of the softmax
#define UNROLLED _Pragma("GCC unroll 16")

typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

// glibc's `expf` for a whole vector, by its name in the x86 vector ABI.
#if LANES == 16
#define EXP _ZGVeN16v_expf
#else
#define EXP _ZGVdN8v_expf
#endif
vec EXP(vec);

static inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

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

// hidden and out [rows, width]
void rms_norm(const float *hidden, const float *weight, float *out, int64_t rows, int64_t width, float eps) {
  for (; rows--; hidden += width, out += width) {
    float scale = 1 / sqrtf(dot(hidden, hidden, width) / width + eps);
    for (int64_t k = 0; k < width; k++) out[k] = hidden[k] * scale * weight[k];
  }
}

// out [rows, features] = input [rows, width] x weight [features, width]^T. `columns` is room for `input`, in whole
// blocks of rows. At a few rows, fetching the weights takes as long as multiplying them, and the libraries do one
// after the other. Here the next block of weights arrives while this one is multiplied.
void linear(const float *input, const float *weight, float *out, float *columns, int64_t rows, int64_t features,
            int64_t width, int64_t threads) {
  int64_t blocks = (rows + ROWS - 1) / ROWS;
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
          UNROLLED for (int v = 0; v < VECTORS; v++) ((vec *)done[f])[v] = sums[f][v];
        for (int64_t r = 0; r < smaller(ROWS, rows - block * ROWS); r++)
          for (int64_t f = first - start; f < FEATURES; f++)
            out[(block * ROWS + r) * features + start + f] = done[f][r];
      }
    }
  }
}

// The `fold` query heads that share a key head, over the keys and values in `slots`. Inlined, so that a usual width
// is a constant.
static inline __attribute__((always_inline)) void attend_path(
    const float *query, const float *keys, const float *values, float *out, const int64_t *slots, int64_t length,
    int64_t slot_size, int64_t fold, int64_t width, float scale) {
  float highest[fold], mass[fold];
  for (int64_t head = 0; head < fold; head++) highest[head] = -INFINITY, mass[head] = 0;
  for (int64_t k = 0; k < fold * width; k++) out[k] = 0;
  for (int64_t first = 0; first < length; first += KEYS) {
    const int64_t *block = slots + first, count = smaller(KEYS, length - first);
    for (int64_t head = 0; head < fold; head++) {
      float weights[KEYS], top = highest[head];
      for (int64_t j = 0; j < count; j++) {
        if (first + KEYS + j < length)  // slots are scattered, so the processor cannot guess the next block's
          for (int64_t k = 16 * head; k < width; k += 16 * fold) {
            __builtin_prefetch(keys + block[KEYS + j] * slot_size + k, 0, 2);
            __builtin_prefetch(values + block[KEYS + j] * slot_size + k, 0, 2);
          }
        weights[j] = scale * dot(query + head * width, keys + block[j] * slot_size, width);
        top = weights[j] > top ? weights[j] : top;
      }
      for (int64_t j = count; j < KEYS; j++) weights[j] = top;  // never read again
      UNROLLED for (int j = 0; j < KEYS; j += LANES) *(vec *)(weights + j) = EXP(*(vec *)(weights + j) - top);
      float decay = top == highest[head] ? 1 : expf(highest[head] - top);
      float added = 0;
      vec sums[width / LANES], *kept = (vec *)(out + head * width);
      UNROLLED for (int64_t v = 0; v < width / LANES; v++) sums[v] = kept[v] * decay;
      for (int64_t j = 0; j < count; j++) {
        const vec *value = (const vec *)(values + block[j] * slot_size);
        UNROLLED for (int64_t v = 0; v < width / LANES; v++) sums[v] += weights[j] * value[v];
        added += weights[j];
      }
      highest[head] = top, mass[head] = mass[head] * decay + added;
      UNROLLED for (int64_t v = 0; v < width / LANES; v++) kept[v] = sums[v];
    }
  }
  for (int64_t head = 0; head < fold; head++)
    for (int64_t k = 0; k < width; k++) out[head * width + k] /= mass[head];
}

// query and out [rows, key_heads * fold, width]; keys and values [slots, key_heads, width]. Row r sees the last
// `window` of slots[bounds[r] : bounds[r + 1]], where they lie: nothing is gathered, and nothing masked.
void attend(const float *query, const float *keys, const float *values, float *out, const int64_t *slots,
            const int64_t *bounds, int64_t rows, int64_t key_heads, int64_t fold, int64_t width, int64_t window,
            int64_t threads, float scale) {
  // Neighbouring rows are relatives, so their shared prefix is still in the processor's cache.
#pragma omp parallel for collapse(2) schedule(dynamic, 4) num_threads(threads)
  for (int64_t head = 0; head < key_heads; head++)
    for (int64_t row = 0; row < rows; row++) {
      int64_t length = smaller(window, bounds[row + 1] - bounds[row]), at = (row * key_heads + head) * fold * width;
#define ATTEND(WIDTH)                                                                                              \
  attend_path(query + at, keys + head * width, values + head * width, out + at, slots + bounds[row + 1] - length, \
              length, key_heads * width, fold, WIDTH, scale)
      if (width == 64) ATTEND(64);
      else if (width == 128) ATTEND(128);
      else ATTEND(width);
    }
}
