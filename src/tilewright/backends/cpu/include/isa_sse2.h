// SSE2 forms of the primitives that isa_portable.h describes. Part of vector.h.

#define TW_GREATER_f32 __builtin_ia32_maxps
#define TW_GREATER_f64h __builtin_ia32_maxpd
#define TW_LESSER_f32 __builtin_ia32_minps
#define TW_LESSER_f64h __builtin_ia32_minpd
#define TW_ANY(mask) (__builtin_ia32_movmskps((tw_f32)(mask)) != 0)
#define TW_STREAM_FENCE() __builtin_ia32_sfence()

#ifndef __FMA__
#define TW_FMA_IS_SLOW 1
#endif

#ifndef __clang__
#define TW_SQRT_f32 __builtin_ia32_sqrtps
#define TW_SQRT_f64h __builtin_ia32_sqrtpd
#define TW_STREAM_b8(p, v) __builtin_ia32_movnti((void *)(p), (int)(v))
#ifdef __x86_64__
#define TW_STREAM_b16(p, v) __builtin_ia32_movnti64((void *)(p), (long long)(v))
#endif
#define TW_STREAM_u32(p, v) __builtin_ia32_movntdq((void *)(p), (tw_i64h)(v))
#endif
