/* Logits to the units of the targets. */
#pragma once
#include "scalar.h"

/* The logits of one run are [targets_per_run][horizon], and the output of all runs is [horizon][target_count]. */
typedef struct {
    int target_count;
    int targets_per_run;
    int32_t horizon;
    const float *means;
    const float *factors;
    const float *lower_bounds; /* NULL if there are none. */
    const int16_t *columns;    /* The feature whose last value is the origin, or -1. NULL if all origins are means. */
} output_scaling_t;

/* Stores the outputs of `run`. A logit's value is logits[i] * logit_scale. `window_shifts` and `window_scales` are
 * those with which the targets were normalised, or NULL. */
SPECIALIZED_KERNEL void unscale_logits(float *out, const output_scaling_t *scaling, int run, const scalar_t *logits,
                                       float logit_scale, const float *last_row, const float *window_shifts,
                                       const float *window_scales) {
    for (int i = 0; i < scaling->targets_per_run; i++) {
        const int target = run * scaling->targets_per_run + i;
        const int feature = scaling->columns ? scaling->columns[target] : -1;
        const float origin = feature < 0 ? scaling->means[target] : last_row[feature];
        for (int32_t step = 0; step < scaling->horizon; step++) {
            float value = (float)logits[i * scaling->horizon + step] * logit_scale * scaling->factors[target];
            if (window_scales && feature >= 0) value = value * window_scales[i] + window_shifts[i];
            value += origin;
            if (scaling->lower_bounds && value < scaling->lower_bounds[target]) value = scaling->lower_bounds[target];
            out[step * scaling->target_count + target] = value;
        }
    }
}
