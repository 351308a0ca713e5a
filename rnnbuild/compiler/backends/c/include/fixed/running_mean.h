/* A weighted running mean, for mean and attention pooling. */
#pragma once
#include "scalar.h"

#define WEIGHT_ONE ((int32_t)1 << 30)

/* Adds weight * (values - mean) to `mean`. `low_bits` extends it by 15 bits, for the small weights of a long stream. */
KERNEL void update_mean(int16_t *mean, int16_t *low_bits, const int16_t *values, int width, int32_t weight) {
    for (int i = 0; i < width; i++) {
        const int32_t previous = (int32_t)mean[i] * 32768 + low_bits[i];
        const int32_t difference = (int32_t)values[i] * 32768 - previous;
        const int32_t updated = previous + (int32_t)(((int64_t)difference * weight + WEIGHT_ONE / 2) >> 30);
        mean[i] = (int16_t)(updated >> 15);
        low_bits[i] = (int16_t)(updated & 32767);
    }
}
