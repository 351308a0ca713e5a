/* Text to token ids. The text must be valid UTF-8. */
#pragma once
#include "characters.h"
#include "token_id.h"

enum { MAX_PREFIX_LENGTH = 6 };

/* Returns the token's index among the `count` entries from `first` on, or -1. */
KERNEL int32_t find_entry(const tokenizer_t *tokenizer, cursor_t start, cursor_t end, int32_t first, int32_t count) {
    for (int32_t low = first, high = first + count; low < high;) {
        const int32_t middle = (low + high) / 2;
        const int32_t index = (int32_t)tokenizer->sorted_entries[middle];
        cursor_t token = start;
        cursor_t entry = tokenizer->entry_bytes + tokenizer->entry_offsets[index];
        cursor_t entry_end = tokenizer->entry_bytes + tokenizer->entry_offsets[index + 1];
        int32_t order = 0;
        while (!order && token < end && entry < entry_end) {
            order = decode_folded(tokenizer, &token) - decode_utf8(&entry);
        }
        if (!order) order = (token < end) - (entry < entry_end);
        if (!order) return index - first;
        if (order > 0) low = middle + 1;
        else high = middle;
    }
    return -1;
}

/* Returns bits for: an initial uppercase letter, a later one, a digit, a hyphen. */
KERNEL int get_token_shape(const tokenizer_t *tokenizer, cursor_t start, cursor_t end) {
    int shape = 0;
    for (cursor_t cursor = start; cursor < end; cursor = skip_character(tokenizer, cursor)) {
        if (get_properties(tokenizer, cursor) & UPPERCASE_FLAG) shape |= cursor == start ? 1 : 2;
        shape |= (*cursor >= '0' && *cursor <= '9') << 2 | (*cursor == '-') << 3;
    }
    return shape;
}

/* Returns suffix * prefix_count + prefix, for the longest suffix and prefix that are entries. */
KERNEL int32_t find_affixes(const tokenizer_t *tokenizer, cursor_t start, cursor_t end) {
    const int32_t first_suffix = tokenizer->vocabulary_size, first_prefix = first_suffix + tokenizer->suffix_count;
    int32_t suffix = 0, prefix = 0;
    cursor_t prefix_end = start;
    for (cursor_t cursor = start; !suffix && cursor < end; cursor = skip_character(tokenizer, cursor)) {
        const int32_t index = find_entry(tokenizer, cursor, end, first_suffix, tokenizer->suffix_count);
        if (index >= 0) suffix = index;
    }
    for (int length = 0; length < MAX_PREFIX_LENGTH && prefix_end < end; length++) {
        int32_t index;
        prefix_end = skip_character(tokenizer, prefix_end);
        index = find_entry(tokenizer, start, prefix_end, first_prefix, tokenizer->prefix_count);
        if (index >= 0) prefix = index;
    }
    return suffix * tokenizer->prefix_count + prefix;
}

KERNEL int32_t get_token_id(const tokenizer_t *tokenizer, cursor_t start, cursor_t end) {
    int32_t word = find_entry(tokenizer, start, end, 0, tokenizer->vocabulary_size);
    if (!HAS_AFFIXES) return word < 0 ? (int32_t)UNKNOWN_ID : word;
    if (word < 0) word = tokenizer->vocabulary_size + find_affixes(tokenizer, start, end);
    return word * SHAPE_COUNT + get_token_shape(tokenizer, start, end);
}

/* Returns the end of a word that may contain decimal separators, hyphens and apostrophes. */
KERNEL cursor_t find_compound_end(const tokenizer_t *tokenizer, cursor_t cursor) {
    for (cursor_t end = cursor;; cursor = end = skip_invisible(tokenizer, end + 1)) {
        while (*end >= '0' && *end <= '9') end = skip_invisible(tokenizer, end + 1);
        if (end == cursor || (*end != '.' && *end != ',')) break;
        if (get_class(tokenizer, skip_invisible(tokenizer, end + 1)) != CLASS_WORD) break;
    }
    for (;; cursor = skip_character(tokenizer, cursor)) {
        cursor_t next = cursor;
        const int32_t code = *cursor ? decode_visible(tokenizer, &next) : 0;
        if (get_class(tokenizer, cursor) == CLASS_WORD) continue;
        if (!(code == '-' || code == '\'' || code == 0x2019) || get_class(tokenizer, next) != CLASS_WORD) return cursor;
    }
}

/* `character_class` is that of the token's first character, at `cursor`. */
KERNEL cursor_t find_token_end(const tokenizer_t *tokenizer, cursor_t cursor, int character_class) {
    if (character_class == CLASS_SYMBOL) {
        const char *unknown = "<unk>";
        cursor_t end = cursor;
        for (; *unknown && *end; unknown++) {
            const int32_t code = KEEPS_COMPOUNDS ? decode_composed(tokenizer, &end) : decode_folded(tokenizer, &end);
            if (code != *unknown) break;
        }
        return *unknown ? skip_character(tokenizer, cursor) : end;
    }
    if (KEEPS_COMPOUNDS) return find_compound_end(tokenizer, cursor);
    while (get_class(tokenizer, cursor) == CLASS_WORD) cursor = skip_character(tokenizer, cursor);
    return cursor;
}

/* Returns whether the text from `start` to the next space is in the vocabulary, and stores its end. */
KERNEL int is_known_compound(const tokenizer_t *tokenizer, cursor_t start, cursor_t *end) {
    for (*end = start; get_class(tokenizer, *end) != CLASS_SPACE;) *end = skip_character(tokenizer, *end);
    return find_entry(tokenizer, start, *end, 0, tokenizer->vocabulary_size) >= 0;
}

/* Returns the id of the next token and advances past it, or returns 0 at the end. `count` tokens precede it. */
KERNEL int32_t read_token_id(const tokenizer_t *tokenizer, cursor_t *cursor, int count) {
    cursor_t start = skip_invisible(tokenizer, *cursor);
    if (tokenizer->max_tokens && count == tokenizer->max_tokens) return 0;
    for (int follows_space = !count; *start; start = skip_character(tokenizer, start)) {
        const int character_class = get_class(tokenizer, start);
        if (KEEPS_COMPOUNDS && follows_space && character_class != CLASS_SPACE) {
            if (is_known_compound(tokenizer, start, cursor)) return get_token_id(tokenizer, start, *cursor);
        }
        if (character_class == CLASS_WORD || character_class == CLASS_SYMBOL) {
            *cursor = find_token_end(tokenizer, start, character_class);
            return get_token_id(tokenizer, start, *cursor);
        }
        follows_space = character_class == CLASS_SPACE;
    }
    *cursor = start;
    return count ? 0 : tokenizer->empty_text_id;
}
