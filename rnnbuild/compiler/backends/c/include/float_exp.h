/* The exponential of a float, without libm. */
#pragma once
#include "simd.h"

/* Returns e^x as 2^n e^r, with a Pade approximant for e^r. `x` is clamped to [-87, 88]. */
INLINE_KERNEL float compute_exp(float x) {
    float r, square, even_terms, odd_terms, power;
    int32_t n, power_bits;
    x = x > 88.0f ? 88.0f : x > -87.0f ? x : -87.0f;
    n = (int32_t)(x * 1.44269504f + 127.5f) - 127;
    r = x - (float)n * 0.693359375f + (float)n * 2.12194440e-4f;
    square = r * r;
    even_terms = 1.0f + square * 0.1f;
    odd_terms = r * (0.5f + square * (1.0f / 120.0f));
    power_bits = (n + 127) << 23;
    memcpy(&power, &power_bits, sizeof power);
    return (even_terms + odd_terms) / (even_terms - odd_terms) * power;
}
