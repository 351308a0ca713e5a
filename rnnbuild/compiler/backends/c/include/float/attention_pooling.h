/* Attention pooling over steps, as an online softmax. */
#pragma once
#include "float_exp.h"
#include "running_mean.h"

/* Returns the new step's weight for update_mean. `exp_sum` is relative to `max_logit`, and starts at 0. */
KERNEL float compute_attention_weight(float logit, float *max_logit, float *exp_sum) {
    float exponential = 1.0f;
    if (*exp_sum > 0 && logit < *max_logit) {
        exponential = compute_exp(logit - *max_logit);
    } else {
        *exp_sum *= compute_exp(*max_logit - logit);
        *max_logit = logit;
    }
    *exp_sum += exponential;
    return exponential / *exp_sum;
}
