/* Loads, stores and shifts on vectors of fixed-point numbers. `>>` is assumed to be an arithmetic shift. */
#pragma once
#include "vector.h"

INLINE_KERNEL vector_t load_vector(const int16_t *source) {
#if LANES == 8
    return (vector_t)_mm256_cvtepi16_epi32(_mm_loadu_si128((const __m128i *)(const void *)source));
#else
    vector_t values = to_vector(0);
    FOR_EACH_LANE(k) LANE(values, k) = source[k];
    return values;
#endif
}

/* `values` must fit in 16 bits. */
INLINE_KERNEL void store_vector(int16_t *destination, vector_t values) {
#if LANES == 8
    const __m128i low = _mm256_castsi256_si128((__m256i)values);
    const __m128i high = _mm256_extracti128_si256((__m256i)values, 1);
    _mm_storeu_si128((__m128i *)(void *)destination, _mm_packs_epi32(low, high));
#else
    FOR_EACH_LANE(k) destination[k] = (int16_t)LANE(values, k);
#endif
}

/* Returns x / 2^bits, rounded half up. `bits` is from 1 to 30. */
INLINE_KERNEL vector_t shift_right(vector_t x, int bits) { return (x + ((int32_t)1 << (bits - 1))) >> bits; }

INLINE_KERNEL vector_t saturate_int16(vector_t x) {
    return select_min(select_max(x, to_vector(-32767 - 1)), to_vector(32767));
}

/* Returns x / 2^bits, rounded and saturated. `bits` may be negative. */
INLINE_KERNEL vector_t rescale_int16(vector_t x, int bits) {
    if (bits > 0) return saturate_int16(shift_right(x, bits < 30 ? bits : 30));
    return saturate_int16(saturate_int16(x) * ((int32_t)1 << (bits > -15 ? -bits : 15)));
}
