/* The origin and the scale with which one feature of a window is normalised. */
#pragma once
#include "platform.h"

/* Returns the index of the row at `position` of the window over a sequence of `length` rows. */
typedef int (*row_selector_t)(int length, int position);

/* Stores the origin, relative to the last value, and the mean absolute deviation from it. The origin is the window's
 * mean if `centered`, and otherwise the last value. The feature's values are `stride` elements apart. */
SPECIALIZED_KERNEL void measure_window(float *shift, float *scale, const float *values, size_t stride, int length,
                                       row_selector_t select_row, int window_length, int centered, float min_scale) {
    const float last = values[(size_t)(length - 1) * stride];
    float mean = 0, deviation_sum = 0;
    if (centered) {
        for (int i = 0; i < window_length; i++) mean += values[(size_t)select_row(length, i) * stride] - last;
        mean /= (float)window_length;
    }
    for (int i = 0; i < window_length; i++) {
        const float deviation = values[(size_t)select_row(length, i) * stride] - last - mean;
        deviation_sum += deviation < 0 ? -deviation : deviation;
    }
    *shift = mean;
    *scale = deviation_sum / (float)window_length;
    *scale = *scale > min_scale ? *scale : min_scale;
}
