/* Viterbi decoding. `transitions` is [tag_count + 1][tag_count + 1], indexed by the previous and the next tag.
 * The index `tag_count` is the boundary tag, which precedes and follows the sequence. */
#pragma once
#include "scalar.h"

#ifndef BACKPOINTER_TYPE
#define BACKPOINTER_TYPE uint16_t
#endif

/* Returns the last tag of the best path that continues with the tag `next`. */
KERNEL int find_best_predecessor(const accumulator_t *path_scores, const accumulator_t *transitions, int tag_count,
                                 int next) {
    int best = 0;
    for (int tag = 1; tag < tag_count; tag++) {
        const accumulator_t score = path_scores[tag] + transitions[(int32_t)tag * (tag_count + 1) + next];
        best = score > path_scores[best] + transitions[(int32_t)best * (tag_count + 1) + next] ? tag : best;
    }
    return best;
}

/* Extends the best path to each tag by step `t`, and stores that step's `backpointers`. `path_scores` has
 * 2 * tag_count elements, of which the second half is scratch. Scores are relative to the best and at least
 * `min_score`, so that they keep their precision and cannot overflow. */
KERNEL void extend_paths(accumulator_t *path_scores, BACKPOINTER_TYPE *backpointers, const scalar_t *logits,
                         const accumulator_t *transitions, int tag_count, int t, accumulator_t min_score) {
    accumulator_t *next_scores = path_scores + tag_count, max_score = 0;
    for (int tag = 0; tag < tag_count; tag++) {
        const int previous = t ? find_best_predecessor(path_scores, transitions, tag_count, tag) : tag_count;
        const accumulator_t transition = transitions[(int32_t)previous * (tag_count + 1) + tag];
        backpointers[tag] = (BACKPOINTER_TYPE)previous;
        next_scores[tag] = (t ? path_scores[previous] : 0) + transition + logits[tag];
        max_score = !tag || next_scores[tag] > max_score ? next_scores[tag] : max_score;
    }
    for (int tag = 0; tag < tag_count; tag++) {
        path_scores[tag] = next_scores[tag] - max_score > min_score ? next_scores[tag] - max_score : min_score;
    }
}
