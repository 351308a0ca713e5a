/* UTF-8 decoding of null-terminated text. */
#pragma once
#include "platform.h"

typedef const uint8_t *cursor_t;

/* Returns the code point at `*cursor` and advances past it, or returns -1 for invalid UTF-8. */
KERNEL int32_t decode_utf8(cursor_t *cursor) {
    static const int32_t min_code_points[] = {0, 0x80, 0x800, 0x10000};
    int32_t code = *(*cursor)++;
    const int continuation_count = (code >= 0xC0) + (code >= 0xE0) + (code >= 0xF0);
    if (code < 0x80) return code;
    if (!continuation_count || code > 0xF4) return -1;
    code &= 0x3F >> continuation_count;
    for (int i = 0; i < continuation_count; i++) {
        if ((**cursor & 0xC0) != 0x80) return -1;
        code = code << 6 | (*(*cursor)++ & 0x3F);
    }
    if (code < min_code_points[continuation_count]) return -1;
    return code > 0x10FFFF || (code >= 0xD800 && code < 0xE000) ? -1 : code;
}

KERNEL int is_valid_utf8(cursor_t cursor) {
    while (*cursor) {
        if (decode_utf8(&cursor) < 0) return 0;
    }
    return 1;
}
