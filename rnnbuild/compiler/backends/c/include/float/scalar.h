/* The element types of a float model. */
#pragma once
#include "simd.h"

#define FIXED_POINT 0

typedef float scalar_t;      /* A value in memory. */
typedef float accumulator_t; /* A value in a register. */

INLINE_KERNEL scalar_t to_scalar(float value) { return value; }
