/* A weighted running mean, for mean and attention pooling. */
#pragma once
#include "arithmetic.h"

#define WEIGHT_ONE 1.0f

/* Adds weight * (values - mean) to `mean`. */
INLINE_KERNEL void update_mean(float *mean, const float *values, int width, float weight) {
    for (int i = 0; i < width; i += LANES) {
        store_vector(mean + i, load_vector(mean + i) + (load_vector(values + i) - load_vector(mean + i)) * weight);
    }
}
