/* The elementwise exponential. */
#pragma once
#include "float_exp.h"
#include "vector.h"

INLINE_KERNEL vector_t apply_exp(vector_t x) {
    FOR_EACH_LANE(k) LANE(x, k) = compute_exp(LANE(x, k));
    return x;
}
