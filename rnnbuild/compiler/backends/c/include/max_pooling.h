/* Max pooling over steps. */
#pragma once
#include "arithmetic.h"

/* `has_values` is 0 before the first step. */
SPECIALIZED_KERNEL void update_max(scalar_t *maxima, int32_t *has_values, const scalar_t *values, int width) {
    if (!*has_values) copy_values(maxima, values, width);
    *has_values = 1;
    for (int i = 0; i < width; i += LANES) {
        store_vector(maxima + i, select_max(load_vector(maxima + i), load_vector(values + i)));
    }
}
