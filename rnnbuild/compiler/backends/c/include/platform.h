/* The standard headers, and the storage classes of kernels. */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* A specialised kernel is inlined into its caller, whose constant arguments remove unused branches. */
#ifdef __GNUC__
#define KERNEL static __attribute__((unused))
#define SPECIALIZED_KERNEL static inline __attribute__((always_inline, unused))
#else
#define KERNEL static inline
#define SPECIALIZED_KERNEL static inline
#endif
