/* A row of raw features to network inputs: standardisation, one-hot encoding and window normalisation. */
#pragma once
#include "scalar.h"

/* The origin of a numeric input. */
enum { FROM_MEAN = -1, FROM_LAST_ROW = -2, FROM_WINDOW = -3 };

/* One network input: (feature - origin) * factor, or whether the feature equals a category. */
typedef struct {
    int16_t feature;
    int16_t category; /* The category's index, or for a numeric feature its origin. */
    float mean;       /* With FROM_WINDOW, the minimum of the window's scale. */
    float factor;
} input_scaling_t;

/* Stores `width` inputs, in which 1 is represented as `one`. `last_row` is NULL if all origins are means.
 * `window_shifts` and `window_scales` come from measure_window, and are NULL if no origin is FROM_WINDOW. */
SPECIALIZED_KERNEL void scale_row(scalar_t *out, const input_scaling_t *scalings, int width, int has_categories,
                                  float one, const float *row, const float *last_row, const float *window_shifts,
                                  const float *window_scales) {
    for (int i = 0; i < width; i++) {
        const input_scaling_t *scaling = &scalings[i];
        float value = row[scaling->feature];
        if (has_categories && scaling->category >= 0) {
            value = value == (float)scaling->category ? one : 0.0f;
        } else if (!last_row || scaling->category == FROM_MEAN) {
            value = (value - scaling->mean) * scaling->factor;
        } else {
            value -= last_row[scaling->feature];
            if (window_scales) value = (value - window_shifts[i]) / window_scales[i];
            value *= scaling->factor;
        }
        out[i] = to_scalar(value);
    }
}
