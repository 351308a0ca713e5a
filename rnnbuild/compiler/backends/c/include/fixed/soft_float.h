/* Floating point in integer arithmetic, for quotients, roots and their operands, whose range is unbounded.
 * The upper 16 bits are a normalised, signed mantissa. The lower 16 are MAX_FRAC_BITS minus its fractional bits.
 * Zero has no bit set. */
#pragma once
#include "exp.h"

#define MAX_FRAC_BITS 1024

INLINE_KERNEL vector_t get_mantissa(vector_t x) { return x >> 16; }

INLINE_KERNEL vector_t get_frac_bits(vector_t x) { return MAX_FRAC_BITS - (x & 0x7FFF); }

/* Converts a fixed-point number. The exponent saturates, since a state may decay without limit. */
INLINE_KERNEL vector_t to_soft_float(vector_t x, vector_t frac_bits) {
    const vector_t sign = x >> 31;
    vector_t magnitude = (x ^ sign) - sign;
    for (int bits = 16; bits; bits >>= 1) {
        const vector_t shift = (((magnitude >> (31 - bits)) - 1) >> 31) & bits;
        magnitude <<= shift;
        frac_bits += shift;
    }
    frac_bits = select_max(select_min(frac_bits - 16, to_vector(MAX_FRAC_BITS)), to_vector(-MAX_FRAC_BITS));
    return ((((magnitude >> 16) ^ sign) - sign) * 65536) | ((MAX_FRAC_BITS - frac_bits) & (-magnitude >> 31));
}

/* Returns `x` in fixed point with `frac_bits` fractional bits. The mantissa is shifted left by at most 15 bits. */
INLINE_KERNEL vector_t align_mantissa(vector_t x, vector_t frac_bits) {
    return (get_mantissa(x) * 32768) >> select_min(apply_relu(get_frac_bits(x) + 15 - frac_bits), to_vector(31));
}

/* Returns `x` in 16 bits, rounded and saturated. */
INLINE_KERNEL vector_t to_fixed_point(vector_t x, int frac_bits) {
    return saturate_int16(shift_right(align_mantissa(x, to_vector(frac_bits + 1)), 1));
}

/* In memory, the exponents are `exponent_offset` elements after the mantissas. */
INLINE_KERNEL vector_t load_soft_float(const int16_t *source, int exponent_offset) {
    return (load_vector(source) * 65536) | (load_vector(source + exponent_offset) & 0x7FFF);
}

INLINE_KERNEL void store_soft_float(int16_t *destination, int exponent_offset, vector_t x) {
    store_vector(destination, get_mantissa(x));
    store_vector(destination + exponent_offset, x & 0x7FFF);
}

INLINE_KERNEL vector_t add_soft_float(vector_t a, vector_t b) {
    const vector_t frac_bits = select_min(get_frac_bits(a), get_frac_bits(b)) + 14;
    return to_soft_float(align_mantissa(a, frac_bits) + align_mantissa(b, frac_bits), frac_bits);
}

INLINE_KERNEL vector_t subtract_soft_float(vector_t a, vector_t b) {
    return add_soft_float(a, to_soft_float(-get_mantissa(b), get_frac_bits(b)));
}

INLINE_KERNEL vector_t multiply_soft_float(vector_t a, vector_t b) {
    return to_soft_float(get_mantissa(a) * get_mantissa(b), get_frac_bits(a) + get_frac_bits(b));
}

/* A divisor of zero is treated as the smallest positive number. */
INLINE_KERNEL vector_t divide_soft_float(vector_t a, vector_t b) {
    vector_t quotient = get_mantissa(a) * 32768, divisor = get_mantissa(b);
    FOR_EACH_LANE(k) LANE(quotient, k) /= LANE(divisor, k) ? LANE(divisor, k) : 1;
    return to_soft_float(quotient, get_frac_bits(a) + 15 - get_frac_bits(b));
}

INLINE_KERNEL vector_t apply_soft_float_sqrt(vector_t x) {
    const vector_t frac_bits = (get_frac_bits(x) + 15) >> 1;
    const vector_t square = apply_relu(align_mantissa(x, frac_bits * 2));
    vector_t root = to_vector(0);
    for (int32_t bit = 1 << 14; bit; bit >>= 1) root += bit & ~((square - (root + bit) * (root + bit)) >> 31);
    return to_soft_float(root, frac_bits);
}

/* `x` is in fixed point, with EXP_FRAC_BITS fractional bits. */
INLINE_KERNEL vector_t apply_soft_float_exp(vector_t x) {
    const vector_t frac_bits = 14 - (x * LOG2_E_Q14 >> (EXP_FRAC_BITS + 14));
    return to_soft_float(apply_exp(x, frac_bits), frac_bits);
}

/* Returns the sum of `count` values, in every lane. */
INLINE_KERNEL vector_t sum_soft_floats(const int16_t *values, int exponent_offset, int count) {
    int32_t max_exponent = 0, sum = 0;
    for (int i = 0; i < count; i++) {
        max_exponent = values[exponent_offset + i] > max_exponent ? values[exponent_offset + i] : max_exponent;
    }
    for (int i = 0; i < count; i++) {
        const int32_t shift = max_exponent - values[exponent_offset + i];
        sum += shift < 16 ? ((int32_t)values[i] + ((int32_t)1 << shift >> 1)) >> shift : 0;
    }
    return to_soft_float(to_vector(sum), to_vector(MAX_FRAC_BITS - max_exponent));
}
