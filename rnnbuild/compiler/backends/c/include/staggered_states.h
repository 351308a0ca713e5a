/* The schedule of a stream's staggered states. State k restarts at patch k * period / state_count of each period,
 * and the oldest state gives the output. `clock` counts rows. */
#pragma once
#include "platform.h"

typedef struct {
    uint32_t patch_size;
    uint32_t period; /* In patches. */
    uint32_t state_count;
    uint32_t phase_count; /* Sets of states: 1, or one for each position in a patch. */
} stream_plan_t;

/* The clock wraps to `patch_size`, so that only the first patch of a stream has lower values. */
SPECIALIZED_KERNEL uint32_t get_next_clock(const stream_plan_t *plan, uint32_t clock) {
    return clock + 1 < (plan->period + 1) * plan->patch_size ? clock + 1 : plan->patch_size;
}

/* All phases share the first patch. After it, each row completes a patch of one phase. */
SPECIALIZED_KERNEL int is_patch_complete(const stream_plan_t *plan, uint32_t clock) {
    return plan->phase_count > 1 ? clock >= plan->patch_size - 1 : clock % plan->patch_size == plan->patch_size - 1;
}

/* Returns the index of the state that has `older_count` older ones. The oldest is the next to restart. */
SPECIALIZED_KERNEL uint32_t get_state_index(const stream_plan_t *plan, uint32_t clock, uint32_t older_count) {
    const uint32_t patch_index = clock / plan->patch_size % plan->period;
    const uint32_t oldest = ((patch_index + 1) * plan->state_count + plan->period - 1) / plan->period;
    return (oldest + older_count) % plan->state_count;
}

/* Returns whether the state `index` starts from zeros at this row. */
SPECIALIZED_KERNEL int is_restart_due(const stream_plan_t *plan, uint32_t clock, uint32_t index) {
    if (clock < plan->patch_size) return 1;
    return plan->state_count > 1 && clock / plan->patch_size % plan->period == index * plan->period / plan->state_count;
}
