/* The elementwise square root, without libm. */
#pragma once
#include "vector.h"

/* Newton's method, from an initial estimate that halves the exponent. */
INLINE_KERNEL vector_t apply_sqrt(vector_t x) {
    uint32_t bits[LANES];
    vector_t root;
    memcpy(bits, &x, sizeof x);
    FOR_EACH_LANE(k) bits[k] = (bits[k] >> 1) + ((uint32_t)127 << 22);
    memcpy(&root, bits, sizeof root);
    for (int iteration = 0; iteration < 3; iteration++) root = 0.5f * (root + x / root);
    return root;
}
