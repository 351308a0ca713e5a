/* Logits to a label index. */
#pragma once
#include "scalar.h"

/* Returns the index of the first maximum. */
KERNEL int find_argmax(const scalar_t *logits, int count) {
    int best = 0;
    for (int i = 1; i < count; i++) best = logits[i] > logits[best] ? i : best;
    return best;
}
