/* Attention pooling over steps, as an online softmax. */
#pragma once
#include "exp.h"
#include "running_mean.h"

/* Returns the new step's weight for update_mean. `exp_sum` is relative to `max_logit`, and starts at 0. */
KERNEL int32_t compute_attention_weight(int32_t logit, int32_t *max_logit, int64_t *exp_sum, int frac_bits) {
    const int32_t difference = logit < *max_logit ? logit - *max_logit : *max_logit - logit;
    const int32_t ratio =
        LANE(apply_exp(rescale_int16(to_vector(difference), frac_bits - EXP_FRAC_BITS), to_vector(15)), 0);
    int32_t exponential = 32767;
    if (*exp_sum > 0 && logit < *max_logit) {
        exponential = ratio;
    } else {
        *exp_sum = *exp_sum * ratio / 32767;
        *max_logit = logit;
    }
    *exp_sum += exponential;
    return (int32_t)((int64_t)exponential * WEIGHT_ONE / *exp_sum);
}
