// Transcendental functions, lane by lane through libm. Include it after vector.h.
#ifndef TW_VECTOR_MATH_H
#define TW_VECTOR_MATH_H

#define TW_LANEWISE_UNARY(name, T, E, scalar)                                        \
  TW_OUTLINE tw_##T tw_##name##_##T(tw_##T a) {                                      \
    for (int l = 0; l < TW_LANES; l++) TW_LANE(E, a, l) = scalar(TW_LANE(E, a, l));  \
    return a;                                                                        \
  }
#define TW_LIBM(ARITY, name)                                  \
  TW_LANEWISE_##ARITY(name, f32, float, __builtin_##name##f)  \
  TW_LANEWISE_##ARITY(name, f64, double, __builtin_##name)
TW_LIBM(UNARY, exp)
TW_LIBM(UNARY, exp2)
TW_LIBM(UNARY, expm1)
TW_LIBM(UNARY, log)
TW_LIBM(UNARY, log2)
TW_LIBM(UNARY, log10)
TW_LIBM(UNARY, log1p)
TW_LIBM(UNARY, tanh)
TW_LIBM(UNARY, erf)
TW_LIBM(UNARY, sin)
TW_LIBM(UNARY, cos)
TW_LIBM(UNARY, tan)
TW_LIBM(UNARY, asin)
TW_LIBM(UNARY, acos)
TW_LIBM(UNARY, atan)
TW_LIBM(UNARY, sinh)
TW_LIBM(UNARY, cosh)
TW_LIBM(UNARY, asinh)
TW_LIBM(UNARY, acosh)
TW_LIBM(UNARY, atanh)
TW_LIBM(BINARY, pow)
TW_LIBM(BINARY, atan2)
TW_LIBM(BINARY, hypot)
TW_LIBM(BINARY, nextafter)

#endif
