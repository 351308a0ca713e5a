/* The description of a tokenizer. An export defines the options, and the smallest element type for each table. */
#pragma once
#include "platform.h"

#ifndef HAS_AFFIXES
#define HAS_AFFIXES 0 /* Whether an id also encodes the token's shape, and an unknown word's suffix and prefix. */
#endif
#ifndef KEEPS_COMPOUNDS
#define KEEPS_COMPOUNDS 0 /* Whether 3.5, well-known, and any known word between spaces are single tokens. */
#endif

#ifndef CASE_PAIRS_TYPE
#define CASE_PAIRS_TYPE uint32_t
#endif
#ifndef COMPOSITIONS_TYPE
#define COMPOSITIONS_TYPE uint32_t
#endif
#ifndef ENTRY_OFFSETS_TYPE
#define ENTRY_OFFSETS_TYPE uint32_t
#endif
#ifndef SORTED_ENTRIES_TYPE
#define SORTED_ENTRIES_TYPE uint32_t
#endif

typedef struct {
    /* These tables are sorted. Each count is that of the table's elements, and is 0 for an absent table. */
    const uint32_t *class_ranges; /* The first code point of each range << CLASS_BITS | its class and flag. */
    int32_t class_ranges_count;
    const uint32_t *invisible_ranges; /* The start and the exclusive end of each range of format characters. */
    int32_t invisible_ranges_count;
    const COMPOSITIONS_TYPE *compositions; /* Triples of a letter, a combining mark and the composed letter. */
    int32_t compositions_count;
    const CASE_PAIRS_TYPE *case_pairs; /* Pairs of an uppercase and a lowercase letter. */
    int32_t case_pairs_count;

    /* The entries are the vocabulary, then the suffixes, then the prefixes. */
    const uint8_t *entry_bytes;                /* The UTF-8 of all entries, concatenated. */
    const ENTRY_OFFSETS_TYPE *entry_offsets;   /* The start of each entry, and the end of the last. */
    const SORTED_ENTRIES_TYPE *sorted_entries; /* Entry indices, sorted by text within each of the three lists. */
    int32_t vocabulary_size;
    int32_t suffix_count;
    int32_t prefix_count;
    int max_tokens;        /* Later tokens are dropped. 0 means no limit. */
    int32_t empty_text_id; /* The only token of a text that has none, or 0. */
} tokenizer_t;
