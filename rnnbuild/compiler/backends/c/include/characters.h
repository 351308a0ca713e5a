/* Table-driven normalisation and classification of characters. The text must be valid UTF-8. */
#pragma once
#include "tokenizer_tables.h"
#include "utf8.h"

enum {
    CLASS_IGNORED = 0,
    CLASS_WORD = 1,   /* Consecutive characters form one token. */
    CLASS_SYMBOL = 2, /* Each character is a token. */
    CLASS_SPACE = 3,
    UPPERCASE_FLAG = 4,
    CLASS_BITS = 3
};

/* Returns the first position from `cursor` on that is not a format character, such as a soft hyphen. */
KERNEL cursor_t skip_invisible(const tokenizer_t *tokenizer, cursor_t cursor) {
    for (cursor_t next = cursor; tokenizer->invisible_ranges_count && *cursor >= 0x80; cursor = next) {
        const uint32_t code = (uint32_t)decode_utf8(&next);
        int32_t index = 0;
        while (index < tokenizer->invisible_ranges_count && tokenizer->invisible_ranges[index] <= code) index++;
        if (index % 2 == 0) break;
    }
    return cursor;
}

/* As decode_utf8, but it also advances past any format characters that follow. */
KERNEL int32_t decode_visible(const tokenizer_t *tokenizer, cursor_t *cursor) {
    const int32_t code = decode_utf8(cursor);
    *cursor = skip_invisible(tokenizer, *cursor);
    return code;
}

/* As decode_visible, but it composes the letter with any combining marks that follow. */
KERNEL int32_t decode_composed(const tokenizer_t *tokenizer, cursor_t *cursor) {
    int32_t code = decode_visible(tokenizer, cursor);
    int32_t low = 0, high = tokenizer->compositions_count / 3;
    while (tokenizer->compositions_count && low < high && **cursor >= 0xCC) { /* Marks start at U+0300. */
        cursor_t next = *cursor;
        const int32_t middle = (low + high) / 2;
        const int32_t base = (int32_t)tokenizer->compositions[3 * middle];
        int32_t order = code - base;
        if (!order) order = decode_visible(tokenizer, &next) - (int32_t)tokenizer->compositions[3 * middle + 1];
        if (order > 0) {
            low = middle + 1;
        } else if (order < 0) {
            high = middle;
        } else { /* Another mark may follow. */
            code = (int32_t)tokenizer->compositions[3 * middle + 2];
            *cursor = next;
            low = 0;
            high = tokenizer->compositions_count / 3;
        }
    }
    return code;
}

/* As decode_composed, but with case folding. */
KERNEL int32_t decode_folded(const tokenizer_t *tokenizer, cursor_t *cursor) {
    const int32_t code = decode_composed(tokenizer, cursor);
    for (int32_t low = 0, high = tokenizer->case_pairs_count / 2; low < high;) {
        const int32_t middle = (low + high) / 2;
        const int32_t uppercase = (int32_t)tokenizer->case_pairs[2 * middle];
        if (uppercase == code) return (int32_t)tokenizer->case_pairs[2 * middle + 1];
        if (uppercase < code) low = middle + 1;
        else high = middle;
    }
    return code;
}

/* Returns the class of the character at `cursor`, with its UPPERCASE_FLAG. */
KERNEL int get_properties(const tokenizer_t *tokenizer, cursor_t cursor) {
    const uint32_t code = (uint32_t)decode_composed(tokenizer, &cursor);
    int32_t low = 0, high = tokenizer->class_ranges_count;
    while (high - low > 1) {
        const int32_t middle = (low + high) / 2;
        if (tokenizer->class_ranges[middle] >> CLASS_BITS <= code) low = middle;
        else high = middle;
    }
    return (int)(tokenizer->class_ranges[low] & ((1 << CLASS_BITS) - 1));
}

/* The end of the text is a space. */
KERNEL int get_class(const tokenizer_t *tokenizer, cursor_t cursor) {
    return *cursor ? get_properties(tokenizer, cursor) & ~UPPERCASE_FLAG : (int)CLASS_SPACE;
}

KERNEL cursor_t skip_character(const tokenizer_t *tokenizer, cursor_t cursor) {
    decode_composed(tokenizer, &cursor);
    return cursor;
}
