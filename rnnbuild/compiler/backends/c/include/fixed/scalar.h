/* The element types of a quantised model. Each tensor has its own number of fractional bits. */
#pragma once
#include "simd.h"

#define FIXED_POINT 1

typedef int16_t scalar_t;      /* A value in memory. */
typedef int32_t accumulator_t; /* A value in a register. */

/* Returns the nearest integer, saturated to +-32767. */
INLINE_KERNEL scalar_t to_scalar(float value) {
    return (scalar_t)(value > 32767.0f ? 32767 : value > -32767.0f ? (int32_t)(value + 32768.5f) - 32768 : -32767);
}
