/* With affix features, a token id is word * SHAPE_COUNT + shape. A word in the vocabulary is its index there.
 * Any other is vocabulary_size + suffix * prefix_count + prefix. */
#pragma once
#include "platform.h"

#ifndef WORD_SUFFIXES_TYPE
#define WORD_SUFFIXES_TYPE uint32_t
#endif
#ifndef WORD_PREFIXES_TYPE
#define WORD_PREFIXES_TYPE uint32_t
#endif

enum { UNKNOWN_ID = 1, SHAPE_COUNT = 16 };

/* Stores the token's index in the word, shape, suffix and prefix embeddings.
 * `word_suffixes` and `word_prefixes` have the affixes of each word in the vocabulary. */
KERNEL void split_token_id(int32_t indices[4], int32_t id, int32_t vocabulary_size, int32_t prefix_count,
                           const WORD_SUFFIXES_TYPE *word_suffixes, const WORD_PREFIXES_TYPE *word_prefixes) {
    const int32_t word = id / SHAPE_COUNT, affixes = word - vocabulary_size;
    indices[0] = affixes < 0 ? word : (int32_t)UNKNOWN_ID;
    indices[1] = id % SHAPE_COUNT;
    indices[2] = affixes < 0 ? (int32_t)word_suffixes[word] : affixes / prefix_count;
    indices[3] = affixes < 0 ? (int32_t)word_prefixes[word] : affixes % prefix_count;
}
