/* Embedding lookup, in a matrix with the layout that compute_matmul reads. */
#pragma once
#include "platform.h"

KERNEL void copy_column(int16_t *out, int32_t column, const int8_t *matrix, const uint8_t *scales, int rows,
                        int32_t columns, int panel_width) {
    const int32_t first = column - column % panel_width;
    const int32_t width = columns - first < panel_width ? columns - first : panel_width;
    const int8_t *weights = matrix + first * (rows + (rows & 1)) + 2 * (column - first);
    for (int row = 0; row < rows; row++) {
        out[row] = (int16_t)(weights[(row & ~1) * width + (row & 1)] * scales[column]);
    }
}
