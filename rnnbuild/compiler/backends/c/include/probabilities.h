/* Logits to probabilities. A logit's value is logits[i] * logit_scale. */
#pragma once
#include "float_exp.h"
#include "scalar.h"

/* If `compensated`, it uses Kahan summation, which keeps the precision of many small terms. */
KERNEL void compute_softmax(float *out, const scalar_t *logits, int32_t count, float logit_scale, int compensated) {
    scalar_t max_logit = logits[0];
    float sum = 0, compensation = 0;
    for (int32_t i = 1; i < count; i++) max_logit = logits[i] > max_logit ? logits[i] : max_logit;
    for (int32_t i = 0; i < count; i++) {
        out[i] = compute_exp((float)((accumulator_t)logits[i] - max_logit) * logit_scale);
        if (compensated) {
            const float term = out[i] - compensation;
            const float next_sum = sum + term;
            compensation = (next_sum - sum) - term;
            sum = next_sum;
        } else {
            sum += out[i];
        }
    }
    for (int32_t i = 0; i < count; i++) out[i] /= sum;
}

KERNEL void compute_sigmoid(float *out, const scalar_t *logits, int count, float logit_scale) {
    for (int i = 0; i < count; i++) out[i] = 1.0f / (1.0f + compute_exp(-((float)logits[i] * logit_scale)));
}
