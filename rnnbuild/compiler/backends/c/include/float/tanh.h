/* The tanh and sigmoid activations. */
#pragma once
#include "arithmetic.h"

/* A rational approximation that is accurate to float precision. */
INLINE_KERNEL vector_t apply_tanh(vector_t x) {
    const vector_t clamped = select_min(select_max(x, to_vector(-8.66f)), to_vector(8.66f));
    const vector_t square = clamped * clamped;
    vector_t numerator = to_vector(1.40356722e-08f);
    vector_t denominator = to_vector(8.05337759e-07f);
    numerator = multiply_add(numerator, square, to_vector(2.10948557e-05f));
    denominator = multiply_add(denominator, square, to_vector(0.000333376925f));
    numerator = multiply_add(numerator, square, to_vector(0.00352497709f));
    denominator = multiply_add(denominator, square, to_vector(0.025988728f));
    numerator = multiply_add(numerator, square, to_vector(0.134057558f));
    denominator = multiply_add(denominator, square, to_vector(0.467390807f));
    numerator = multiply_add(numerator, square, to_vector(1.0f));
    denominator = multiply_add(denominator, square, to_vector(1.0f));
    return clamped * numerator / denominator;
}

INLINE_KERNEL vector_t apply_sigmoid(vector_t x) {
    return multiply_add(apply_tanh(0.5f * x), to_vector(0.5f), to_vector(0.5f));
}
