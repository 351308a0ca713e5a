/* The elementwise exponential. */
#pragma once
#include "arithmetic.h"

#define EXP_FRAC_BITS 10 /* Of the argument. */
#define LOG2_E_Q14 23637

/* Returns e^x with `frac_bits` fractional bits, saturated. It is 32767 / 2^exponent, with a cubic for the fraction. */
INLINE_KERNEL vector_t apply_exp(vector_t x, vector_t frac_bits) {
    const vector_t exponent = /* With 11 fractional bits. */
        apply_relu(saturate_int16((15 - frac_bits) * 2048 - shift_right(x * LOG2_E_Q14, EXP_FRAC_BITS + 3)));
    const vector_t fraction = exponent & 2047;
    vector_t polynomial = shift_right(224 * fraction, 11) - 1743;
    polynomial = shift_right(polynomial * fraction, 11) + 7844;
    polynomial = shift_right(polynomial * fraction, 11) - 22709;
    return (shift_right(polynomial * fraction, 11) + 32767) >> (exponent >> 11);
}
