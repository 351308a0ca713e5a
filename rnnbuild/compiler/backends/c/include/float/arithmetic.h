/* Loads, stores and arithmetic on vectors of floats. */
#pragma once
#include "vector.h"

#if LANES > 1
typedef float unaligned_vector_t __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
#else
typedef float unaligned_vector_t;
#endif

INLINE_KERNEL vector_t load_vector(const float *source) { return *(const unaligned_vector_t *)source; }

INLINE_KERNEL void store_vector(float *destination, vector_t values) { *(unaligned_vector_t *)destination = values; }

/* Returns a * b + c. */
INLINE_KERNEL vector_t multiply_add(vector_t a, vector_t b, vector_t c) {
#if LANES == 8 && defined(__FMA__)
    return _mm256_fmadd_ps(a, b, c);
#else
    return a * b + c;
#endif
}
