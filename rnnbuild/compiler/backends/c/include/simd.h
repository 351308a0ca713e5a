/* Selects the vector width. Define PLAIN_LOOPS for scalar code. */
#pragma once
#include "platform.h"

#if defined(PLAIN_LOOPS) || !(defined(__clang__) || __GNUC__ >= 9)
#define LANES 1
#elif defined(__AVX2__)
#define LANES 8
#include <immintrin.h>
#elif defined(__SSE2__)
#define LANES 4
#include <emmintrin.h>
#elif defined(__ARM_NEON) || defined(__wasm_simd128__)
#define LANES 4
#else
#define LANES 1
#endif

/* The number of elements that a vector load or store may access past the last one. Their values are never used. */
#define VECTOR_PADDING (LANES - 1)

#if LANES == 1 && __GNUC__ >= 9 && !defined(__clang__)
/* One copy and one stack frame, as the flash and stack estimates assume. */
#define NOINLINE_KERNEL static __attribute__((noipa, unused))
#else
#define NOINLINE_KERNEL KERNEL
#endif

#if LANES > 1
#define INLINE_KERNEL SPECIALIZED_KERNEL
#define MATMUL_KERNEL SPECIALIZED_KERNEL
#elif defined(__GNUC__)
#define INLINE_KERNEL static inline __attribute__((unused))
#define MATMUL_KERNEL NOINLINE_KERNEL
#else
#define INLINE_KERNEL KERNEL
#define MATMUL_KERNEL KERNEL
#endif
