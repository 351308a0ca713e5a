/* Mean pooling over steps. */
#pragma once
#include "running_mean.h"

/* Increments `step_count`, which saturates, and returns the new step's weight for update_mean. */
SPECIALIZED_KERNEL accumulator_t compute_mean_weight(int32_t *step_count) {
    *step_count += *step_count < INT32_MAX;
    return WEIGHT_ONE / (accumulator_t)*step_count;
}
