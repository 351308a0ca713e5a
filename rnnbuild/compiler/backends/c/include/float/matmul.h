/* Vector-matrix multiplication. A matrix is stored as panels of `panel_width` columns, each in row-major order. */
#pragma once
#include "arithmetic.h"

#if LANES > 1
INLINE_KERNEL void multiply_panel(float *out, const float *x, const float *panel, int rows, int width, int reversed) {
    for (int first = 0; first < width; first += TILE_VECTORS * LANES) {
        const int count = (width - first + VECTOR_PADDING) / LANES;
        vector_t sums[TILE_VECTORS] = {{0}};
        _Pragma("GCC unroll 2") for (int i = 0; i < rows; i++) {
            const int row = reversed ? rows - 1 - i : i;
            const float *weights = panel + row * width + first;
            FOR_EACH_TILE_VECTOR(k, count) {
                sums[k] = multiply_add(to_vector(x[row]), load_vector(weights + k * LANES), sums[k]);
            }
        }
        FOR_EACH_TILE_VECTOR(k, count) store_vector(out + first + k * LANES, sums[k]);
    }
}
#else
INLINE_KERNEL void multiply_panel(float *out, const float *x, const float *panel, int rows, int width, int reversed) {
    (void)reversed;
    for (int column = 0; column < width; column++) {
        const float *weights = panel + column;
        float sum = 0;
        for (int row = 0; row < rows; row++) sum += x[row] * weights[(int32_t)row * width];
        out[column] = sum;
    }
}
#endif

/* Stores x @ matrix. If `reversed`, it reads the matrix from its end, which the previous call left in the cache. */
MATMUL_KERNEL void compute_matmul(float *out, const float *x, const float *matrix, int rows, int32_t columns,
                                  int panel_width, int reversed) {
    const int32_t tail = columns - columns % panel_width; /* The first column of a last, narrower panel. */
    const int tail_width = (int)(columns - tail);
    if (tail < columns && reversed) multiply_panel(out + tail, x, matrix + tail * rows, rows, tail_width, 1);
    for (int32_t i = 0; i < tail; i += panel_width) {
        const int32_t first = reversed ? tail - panel_width - i : i;
        multiply_panel(out + first, x, matrix + first * rows, rows, panel_width, reversed);
    }
    if (tail < columns && !reversed) multiply_panel(out + tail, x, matrix + tail * rows, rows, tail_width, 0);
}
