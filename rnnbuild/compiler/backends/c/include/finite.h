/* Input validation that does not depend on the compiler's floating-point options. */
#pragma once
#include "platform.h"

KERNEL int is_all_finite(const float *values, size_t count) {
    uint32_t bits, has_non_finite = 0;
    for (size_t i = 0; i < count; i++) {
        memcpy(&bits, values + i, sizeof bits);
        has_non_finite |= (bits & 0x7F800000) == 0x7F800000;
    }
    return !has_non_finite;
}
