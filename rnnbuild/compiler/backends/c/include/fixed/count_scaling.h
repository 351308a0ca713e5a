/* The kernels of scaling.h, window_statistics.h and unscaling.h for 16-bit sensor counts, with no floating point. */
#pragma once
#include "scaling.h"
#include "unscaling.h"
#include "window_statistics.h"

#define COUNT_FRAC_BITS 24
#define COUNT_ONE ((int64_t)1 << COUNT_FRAC_BITS)

/* Converts a constant expression at compile time. */
#define TO_COUNT_FIXED_POINT(value) ((int64_t)((value) * 16777216.0))

/* An input is (count * gain + offset) / COUNT_ONE. `offset` is 0 unless the origin is the mean.
 * With FROM_WINDOW, `gain` is the sign of the count's size. */
typedef struct {
    int64_t gain;
    int64_t offset;
} count_scaling_t;

/* The output 0 stands for the value (last count * gain + offset) / COUNT_ONE, in units of the output. */
typedef struct {
    int64_t gain;
    int64_t offset;
    int8_t sign; /* Of the value of one unit of the output. */
    int8_t non_negative;
} count_target_t;

/* As scale_row. The factors and means of `scalings` are replaced by `count_scalings`.
 * `one_q8` is the representation of 1 with 8 more fractional bits. */
SPECIALIZED_KERNEL void scale_count_row(int16_t *out, const input_scaling_t *scalings,
                                        const count_scaling_t *count_scalings, int width, int64_t one_q8,
                                        const int16_t *row, const int16_t *last_row, const int64_t *window_shifts,
                                        const int64_t *window_scales) {
    for (int i = 0; i < width; i++) {
        const int feature = scalings[i].feature, category = scalings[i].category;
        const int64_t gain = count_scalings[i].gain;
        const int is_relative = last_row && category < FROM_MEAN;
        const int32_t count = (int32_t)row[feature] - (is_relative ? last_row[feature] : 0);
        int64_t value;
        if (category >= 0) {
            value = count == category ? one_q8 >> 8 : 0;
        } else if (window_scales && is_relative) {
            value = (gain * (count * COUNT_ONE - window_shifts[i]) * one_q8 / window_scales[i] + 128) >> 8;
        } else {
            value = (count * gain + count_scalings[i].offset + COUNT_ONE / 2) >> COUNT_FRAC_BITS;
        }
        out[i] = (int16_t)(value > 32767 ? 32767 : value > -32767 ? value : -32767);
    }
}

/* As measure_window. The results are in counts, with COUNT_FRAC_BITS fractional bits. */
SPECIALIZED_KERNEL void measure_count_window(int64_t *shift, int64_t *scale, const int16_t *values, size_t stride,
                                             int length, row_selector_t select_row, int window_length, int centered) {
    const int32_t last = values[(size_t)(length - 1) * stride];
    int64_t mean = 0, deviation_sum = 0;
    if (centered) {
        for (int i = 0; i < window_length; i++) {
            mean += (values[(size_t)select_row(length, i) * stride] - last) * COUNT_ONE;
        }
        mean /= window_length;
    }
    for (int i = 0; i < window_length; i++) {
        const int64_t deviation = (values[(size_t)select_row(length, i) * stride] - last) * COUNT_ONE - mean;
        deviation_sum += deviation < 0 ? -deviation : deviation;
    }
    *shift = mean;
    *scale = deviation_sum / window_length;
    *scale = *scale > 1 ? *scale : 1;
}

/* Returns `output` saturated to 16 bits. For a non-negative target, it is clamped to a non-negative value. */
SPECIALIZED_KERNEL int16_t clamp_count_output(int64_t output, const count_target_t *target, int last_count) {
    const int64_t limit = -((last_count * target->gain + target->offset) * target->sign >> COUNT_FRAC_BITS);
    if (target->non_negative && output * target->sign < limit) output = limit * target->sign;
    return (int16_t)(output > 32767 ? 32767 : output < -32768 ? -32768 : output);
}

/* As unscale_logits, but an output is the logit itself, or with window normalisation a count of its target.
 * `targets` is NULL if there is neither a lower bound nor window normalisation. */
SPECIALIZED_KERNEL void unscale_count_logits(int16_t *out, const output_scaling_t *scaling,
                                             const count_target_t *targets, int run, const int16_t *logits,
                                             int frac_bits, const int16_t *last_row, const int64_t *window_shifts,
                                             const int64_t *window_scales) {
    for (int i = 0; i < scaling->targets_per_run; i++) {
        const int target = run * scaling->targets_per_run + i;
        const int feature = scaling->columns ? scaling->columns[target] : -1;
        const int last_count = feature < 0 ? 0 : last_row[feature];
        for (int32_t step = 0; step < scaling->horizon; step++) {
            int64_t output = logits[i * scaling->horizon + step];
            if (window_scales && feature >= 0) {
                output *= targets[target].sign * window_scales[i];
                output = frac_bits < 0 ? output * ((int64_t)1 << -frac_bits) : output / ((int64_t)1 << frac_bits);
                output = last_count + ((output + window_shifts[i] + COUNT_ONE / 2) >> COUNT_FRAC_BITS);
            }
            out[step * scaling->target_count + target] =
                targets ? clamp_count_output(output, &targets[target], last_count) : (int16_t)output;
        }
    }
}
