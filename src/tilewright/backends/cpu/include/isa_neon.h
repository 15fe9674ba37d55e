// AArch64 forms of the primitives that isa_portable.h describes. Part of vector.h.
// GCC renames these builtins between releases, so each group is asked for; Clang vectorises the defaults.

#if __has_builtin(__builtin_aarch64_fmav4sf)
#define TW_FMA_f32 __builtin_aarch64_fmav4sf
#define TW_FMA_f64h __builtin_aarch64_fmav2df
#endif
#if __has_builtin(__builtin_aarch64_sqrtv4sf)
#define TW_SQRT_f32 __builtin_aarch64_sqrtv4sf
#define TW_SQRT_f64h __builtin_aarch64_sqrtv2df
#endif
#if __has_builtin(__builtin_aarch64_fmax_nanv4sf)
#define TW_MAXIMUM_f32 __builtin_aarch64_fmax_nanv4sf
#define TW_MAXIMUM_f64h __builtin_aarch64_fmax_nanv2df
#define TW_MINIMUM_f32 __builtin_aarch64_fmin_nanv4sf
#define TW_MINIMUM_f64h __builtin_aarch64_fmin_nanv2df
#endif

typedef TW_VECTOR(__fp16, TW_LANES) tw_neon_f16;
#if __has_builtin(__builtin_aarch64_float_extend_lo_v4sf)
#define TW_F16_TO_F32(v) __builtin_aarch64_float_extend_lo_v4sf((tw_neon_f16)(v))
#define TW_F32_TO_F16(x) ((tw_b16)__builtin_aarch64_float_truncate_lo_v4hf(x))
#else
#define TW_F16_TO_F32(v) __builtin_convertvector((tw_neon_f16)(v), tw_f32)
#define TW_F32_TO_F16(x) ((tw_b16)__builtin_convertvector(x, tw_neon_f16))
#endif
