/* Vector-matrix multiplication with 8-bit weights and a scale for each column.
 * A matrix is stored as panels of `panel_width` columns. In a panel, each pair of rows is interleaved. */
#pragma once
#include "arithmetic.h"

/* Returns sums * scales / 2^shift, saturated. The low 8 bits are multiplied separately, so that nothing overflows. */
INLINE_KERNEL vector_t scale_sums(vector_t sums, const uint8_t *scales, int shift) {
    const int excess_shift = shift > 28 ? shift - 28 : 0;
#if LANES == 8
    const vector_t factors = (vector_t)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)(const void *)scales));
#else
    vector_t factors = sums;
    FOR_EACH_LANE(k) LANE(factors, k) = scales[k];
#endif
    sums = (sums >> 8) * factors + shift_right((sums & 255) * factors, 8);
    return rescale_int16(sums >> (excess_shift < 31 ? excess_shift : 31), shift - 8 - excess_shift);
}

#if LANES > 1
/* Returns, for each column, the dot product of two inputs and the column's two weights. */
INLINE_KERNEL vector_t multiply_pairs(const int16_t *x, const int8_t *weights) {
#ifdef __SSE2__
    int32_t pair;
    memcpy(&pair, x, sizeof pair);
#endif
#if LANES == 8
    const __m128i bytes = _mm_loadu_si128((const __m128i *)(const void *)weights);
    return (vector_t)_mm256_madd_epi16(_mm256_cvtepi8_epi16(bytes), (__m256i)to_vector(pair));
#elif defined(__SSE2__)
    const __m128i bytes = _mm_loadl_epi64((const __m128i *)(const void *)weights);
    return (vector_t)_mm_madd_epi16(_mm_srai_epi16(_mm_unpacklo_epi8(bytes, bytes), 8), (__m128i)to_vector(pair));
#else
    const vector_t even_row = {weights[0], weights[2], weights[4], weights[6]};
    const vector_t odd_row = {weights[1], weights[3], weights[5], weights[7]};
    return even_row * to_vector(x[0]) + odd_row * to_vector(x[1]);
#endif
}

INLINE_KERNEL void multiply_panel(int16_t *out, const int16_t *x, const int8_t *panel, const uint8_t *scales, int rows,
                                  int width, int shift) {
    for (int first = 0; first < width; first += TILE_VECTORS * LANES) {
        const int count = (width - first + VECTOR_PADDING) / LANES;
        vector_t sums[TILE_VECTORS] = {{0}};
        for (int row = 0; row < rows; row += 2) {
            const int8_t *weights = panel + row * width + 2 * first;
            FOR_EACH_TILE_VECTOR(k, count) sums[k] += multiply_pairs(x + row, weights + 2 * k * LANES);
        }
        FOR_EACH_TILE_VECTOR(k, count) {
            store_vector(out + first + k * LANES, scale_sums(sums[k], scales + first + k * LANES, shift));
        }
    }
}
#else
INLINE_KERNEL void multiply_panel(int16_t *out, const int16_t *x, const int8_t *panel, const uint8_t *scales, int rows,
                                  int width, int shift) {
    for (int column = 0; column < width; column++) {
        int32_t sum = 0;
        for (int row = 0; row < rows; row += 2) {
            const int8_t *weights = panel + (int32_t)row * width + 2 * column;
            sum += (int32_t)x[row] * weights[0] + (int32_t)x[row + 1] * weights[1];
        }
        store_vector(out + column, scale_sums(sum, scales + column, shift));
    }
}
#endif

/* Stores (x @ matrix) * scales / 2^shift. An odd `rows` is padded with a row of zeros, and `x` with any value.
 * The magnitudes in a column must sum to at most 65535, so that no input overflows 32 bits. */
MATMUL_KERNEL void compute_matmul(int16_t *out, const int16_t *x, const int8_t *matrix, const uint8_t *scales, int rows,
                                  int32_t columns, int panel_width, int shift) {
    int32_t first = 0;
    rows += rows & 1;
    for (; first + panel_width <= columns; first += panel_width) {
        multiply_panel(out + first, x, matrix + first * rows, scales + first, rows, panel_width, shift);
    }
    if (first < columns) {
        const int tail_width = (int)(columns % panel_width);
        multiply_panel(out + first, x, matrix + first * rows, scales + first, rows, tail_width, shift);
    }
}
