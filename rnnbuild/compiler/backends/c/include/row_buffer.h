/* A sliding window of `length` rows, each of `row_size` bytes, that advances by `stride` rows. */
#pragma once
#include "platform.h"

/* Appends `row` and returns whether the window is full. A negative `count` skips the rows between two windows. */
SPECIALIZED_KERNEL int append_row(void *rows, int32_t *count, const void *row, size_t row_size, int32_t length,
                                  int32_t stride) {
    if (stride <= length || *count >= 0) memcpy((char *)rows + (size_t)*count * row_size, row, row_size);
    return ++*count >= length;
}

/* Drops the oldest `stride` rows of a full window. */
SPECIALIZED_KERNEL void drop_rows(void *rows, int32_t *count, size_t row_size, int32_t length, int32_t stride) {
    *count -= stride;
    if (stride < length) memmove(rows, (char *)rows + (size_t)stride * row_size, (size_t)(length - stride) * row_size);
}
