// Transcendental functions, for the kernels that use one. Include it after vector.h.
// A lane's result never depends on another lane. Everything is vector code, except for angles above 2^20
// and the f64 functions listed at the end, which go lane by lane through libm.
#ifndef TW_VECTOR_MATH_H
#define TW_VECTOR_MATH_H

#include "math_coefficients.h"

#define TW_PASTE_NOW(a, b) a##b
#define TW_PASTE(a, b) TW_PASTE_NOW(a, b)
#define TW_COUNT(array) ((int)(sizeof(array) / sizeof(array)[0]))

// Without the instruction, f32 gets an exact product from f64, and the f64 routines do not need one.
#ifdef TW_FMA_IS_SLOW
TW_INLINE tw_f32 tw_multiply_add_f32(tw_f32 a, tw_f32 b, tw_f32 c) {
  return tw_f64_to_f32(tw_add_f64(tw_multiply_f64(tw_f32_to_f64(a), tw_f32_to_f64(b)), tw_f32_to_f64(c)));
}
TW_INLINE tw_f64h tw_multiply_add_f64h(tw_f64h a, tw_f64h b, tw_f64h c) { return a * b + c; }
#else
TW_INLINE tw_f32 tw_multiply_add_f32(tw_f32 a, tw_f32 b, tw_f32 c) { return TW_FMA_f32(a, b, c); }
TW_INLINE tw_f64h tw_multiply_add_f64h(tw_f64h a, tw_f64h b, tw_f64h c) { return TW_FMA_f64h(a, b, c); }
#endif

#define TW_P f32
#define TW_E float
#define TW_ROUTINE TW_INLINE
#define TW_BY_WIDTH(f32, f64) (f32)
#include "math_width.h"

// Each f64 routine is called once for each half, so inlining is left to the compiler.
#define TW_P f64h
#define TW_E double
#define TW_ROUTINE static inline
#define TW_BY_WIDTH(f32, f64) (f64)
#include "math_width.h"

#if TW_LANES == 16
#include "math_avx512.h"
#else
#define TW_PORTABLE_F32(name) \
  TW_INLINE tw_f32 tw_##name##_f32(tw_f32 x) { return tw_portable_##name##_f32(x); }
TW_PORTABLE_F32(exp)
TW_PORTABLE_F32(exp2)
TW_PORTABLE_F32(log)
TW_PORTABLE_F32(tanh)
TW_PORTABLE_F32(erf)
#endif
#include "math_widened.h"

#define TW_BY_HALVES(name, routine)                                 \
  TW_INLINE tw_f64 tw_##name##_f64(tw_f64 x) {                      \
    return (tw_f64){routine##_f64h(x.low), routine##_f64h(x.high)}; \
  }
TW_BY_HALVES(exp, tw_portable_exp)
TW_BY_HALVES(exp2, tw_portable_exp2)
TW_BY_HALVES(expm1, tw_expm1)
TW_BY_HALVES(log, tw_portable_log)
TW_BY_HALVES(log2, tw_log2)
TW_BY_HALVES(log10, tw_log10)
TW_BY_HALVES(log1p, tw_log1p)
TW_BY_HALVES(tanh, tw_portable_tanh)
TW_BY_HALVES(erf, tw_portable_erf)
TW_BY_HALVES(sin, tw_sin)
TW_BY_HALVES(cos, tw_cos)
TW_INLINE tw_f64 tw_nextafter_f64(tw_f64 x, tw_f64 toward) {
  return (tw_f64){tw_nextafter_f64h(x.low, toward.low), tw_nextafter_f64h(x.high, toward.high)};
}

TW_OUTLINE tw_f64 tw_each_lane_f64(double (*scalar)(double), tw_f64 x) {
  for (int l = 0; l < TW_LANES; l++) TW_LANE(double, x, l) = scalar(TW_LANE(double, x, l));
  return x;
}
#define TW_LIBM_F64(name) \
  double name(double);    \
  TW_INLINE tw_f64 tw_##name##_f64(tw_f64 x) { return tw_each_lane_f64(name, x); }
TW_LIBM_F64(tan)
TW_LIBM_F64(asin)
TW_LIBM_F64(acos)
TW_LIBM_F64(atan)
TW_LIBM_F64(sinh)
TW_LIBM_F64(cosh)
TW_LIBM_F64(asinh)
TW_LIBM_F64(acosh)
TW_LIBM_F64(atanh)
TW_LANEWISE_BINARY(pow, f64, double, __builtin_pow)
TW_LANEWISE_BINARY(atan2, f64, double, __builtin_atan2)
TW_LANEWISE_BINARY(hypot, f64, double, __builtin_hypot)

#endif
