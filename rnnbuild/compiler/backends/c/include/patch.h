/* The patch of a stream, which consists of its latest rows. */
#pragma once
#include "scalar.h"

/* Drops the first of `row_count` rows. Inlined, this would become a call of memmove, which costs more flash. */
NOINLINE_KERNEL void shift_patch(scalar_t *patch, int row_count, int row_width) {
    for (int i = 0; i < (row_count - 1) * row_width; i++) patch[i] = patch[i + row_width];
}
