/* Embedding lookup, in a matrix with the layout that compute_matmul reads. */
#pragma once
#include "platform.h"

KERNEL void copy_column(float *out, int32_t column, const float *matrix, int rows, int32_t columns, int panel_width) {
    const int32_t first = column - column % panel_width;
    const int32_t width = columns - first < panel_width ? columns - first : panel_width;
    for (int row = 0; row < rows; row++) out[row] = matrix[first * rows + row * width + (column - first)];
}
