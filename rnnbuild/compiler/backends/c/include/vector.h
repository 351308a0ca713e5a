/* vector_t has LANES accumulators. With one lane it is a plain number. */
#pragma once
#include "scalar.h"

#if LANES > 1
typedef accumulator_t vector_t __attribute__((vector_size(4 * LANES)));
typedef int32_t vector_mask_t __attribute__((vector_size(4 * LANES)));
#define LANE(vector, k) (vector)[k]
#define TILE_VECTORS 12 /* The number of vectors of sums that a matmul keeps in registers. */
#define FOR_EACH_TILE_VECTOR(k, count) _Pragma("GCC unroll 12") for (int k = 0; k < TILE_VECTORS; k++) if (k < (count))
#else
typedef accumulator_t vector_t;
#define LANE(vector, k) (vector)
#endif
#define FOR_EACH_LANE(k) for (int k = 0; k < LANES; k++)

/* Returns a vector with `x` in every lane. */
INLINE_KERNEL vector_t to_vector(accumulator_t x) {
#if LANES == 8
    const vector_t vector = {x, x, x, x, x, x, x, x};
#elif LANES == 4
    const vector_t vector = {x, x, x, x};
#else
    const vector_t vector = x;
#endif
    return vector;
}

INLINE_KERNEL vector_t select_max(vector_t a, vector_t b) {
#if LANES == 8 && FIXED_POINT
    return (vector_t)_mm256_max_epi32((__m256i)a, (__m256i)b);
#elif LANES == 8
    return _mm256_max_ps(a, b);
#elif LANES > 1
    const vector_mask_t mask = a > b;
    return (vector_t)(((vector_mask_t)a & mask) | ((vector_mask_t)b & ~mask));
#else
    return a > b ? a : b;
#endif
}

INLINE_KERNEL vector_t select_min(vector_t a, vector_t b) {
#if LANES == 8 && FIXED_POINT
    return (vector_t)_mm256_min_epi32((__m256i)a, (__m256i)b);
#elif LANES == 8
    return _mm256_min_ps(a, b);
#elif LANES > 1
    const vector_mask_t mask = a < b;
    return (vector_t)(((vector_mask_t)a & mask) | ((vector_mask_t)b & ~mask));
#else
    return a < b ? a : b;
#endif
}

INLINE_KERNEL vector_t apply_relu(vector_t x) { return select_max(x, to_vector(0)); }

INLINE_KERNEL void copy_values(scalar_t *destination, const scalar_t *source, int count) {
    memcpy(destination, source, (size_t)count * sizeof *source);
}

INLINE_KERNEL accumulator_t sum_values(const scalar_t *values, int count) {
    accumulator_t sum = 0;
    for (int i = 0; i < count; i++) sum += values[i];
    return sum;
}
