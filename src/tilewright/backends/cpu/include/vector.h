// The SIMD prelude of every generated CPU kernel. It includes no intrinsics header and next to no libc,
// because parsing those would take longer than compiling the kernel.
#ifndef TW_VECTOR_H
#define TW_VECTOR_H

#include <stdint.h>

#define TW_INLINE static inline __attribute__((always_inline))
#define TW_OUTLINE static __attribute__((noinline, unused))
#define TW_LIKELY(condition) __builtin_expect(!!(condition), 1)
#define TW_KNOWN(condition) (__builtin_constant_p(condition) && (condition))

#if defined(__AVX512F__) && defined(__AVX512BW__) && defined(__AVX512VL__) && defined(__AVX512DQ__)
#define TW_LANES 16
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define TW_LANES 8
#else
#define TW_LANES 4
#endif

#include "vector_types.h"

// An instruction set defines the primitives it has a better form of; isa_portable.h supplies the rest.
#if TW_LANES == 16
#include "isa_avx512.h"
#elif TW_LANES == 8
#include "isa_avx2.h"
#elif defined(__SSE2__)
#include "isa_sse2.h"
#elif defined(__aarch64__)
#include "isa_neon.h"
#endif
#include "isa_portable.h"

float fmodf(float, float), floorf(float), copysignf(float, float);
double fmod(double, double), floor(double), copysign(double, double);
#include "scalar.h"

#include "vector_convert.h"
#include "vector_memory.h"
#include "vector_arithmetic.h"

#endif
