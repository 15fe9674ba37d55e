// Scalar routines that every back end shares; valid as C and as C++, and free of signed overflow.
// The includer defines TW_INLINE, the fixed-width integer types, fmod, floor, copysign and their f forms.
#ifndef TW_SCALAR_H
#define TW_SCALAR_H

// The quotient is derived from the exact remainder, as floor(a / b) is off by one when a / b rounds up.
#define TW_SCALAR_FLOAT_DIVISION(T, E, FMOD, FLOOR, COPYSIGN)  \
  TW_INLINE E tw_scalar_remainder_##T(E a, E b) {              \
    E rest = FMOD(a, b);                                       \
    if (rest == 0) return COPYSIGN((E)0, b);                   \
    return (rest < 0) != (b < 0) ? rest + b : rest;            \
  }                                                            \
  TW_INLINE E tw_scalar_floor_divide_##T(E a, E b) {           \
    if (b == 0) return a / b;                                  \
    E rest = FMOD(a, b);                                       \
    E nearly_whole = (a - rest) / b;                           \
    if (rest != 0 && (rest < 0) != (b < 0)) nearly_whole -= 1; \
    if (nearly_whole == 0) return COPYSIGN((E)0, a / b);       \
    E whole = FLOOR(nearly_whole);                             \
    return nearly_whole - whole > (E)0.5 ? whole + 1 : whole;  \
  }
TW_SCALAR_FLOAT_DIVISION(f32, float, fmodf, floorf, copysignf)
TW_SCALAR_FLOAT_DIVISION(f64, double, fmod, floor, copysign)

// Division by zero gives 0, and the smallest integer divided by -1 wraps.
#define TW_SCALAR_INTEGERS(BITS, S, U)                                                \
  TW_INLINE U tw_scalar_floor_divide_u##BITS(U a, U b) { return b == 0 ? 0 : a / b; } \
  TW_INLINE U tw_scalar_remainder_u##BITS(U a, U b) { return b == 0 ? 0 : a % b; }    \
  TW_INLINE U tw_scalar_pow_u##BITS(U base, U exponent) {                             \
    U power = 1;                                                                      \
    for (; exponent != 0; exponent >>= 1, base *= base)                               \
      if (exponent & 1) power *= base;                                                \
    return power;                                                                     \
  }                                                                                   \
  /* Without branches, a compiler merges the repeats in a long index at once. */      \
  TW_INLINE S tw_safe_divisor_i##BITS(S b) { return b + (b == 0) + 2 * (b == -1); }   \
  TW_INLINE S tw_scalar_floor_divide_i##BITS(S a, S b) {                              \
    S by = tw_safe_divisor_i##BITS(b);                                                \
    S quotient = a / by - ((a % by != 0) & ((a ^ by) < 0));                           \
    return (S)((U)quotient * (U)(b - by + 1));                                        \
  }                                                                                   \
  TW_INLINE S tw_scalar_remainder_i##BITS(S a, S b) {                                 \
    S by = tw_safe_divisor_i##BITS(b), rest = a % by;                                 \
    return rest + (by & -(S)((rest != 0) & ((rest ^ by) < 0)));                       \
  }                                                                                   \
  TW_INLINE S tw_scalar_pow_i##BITS(S base, S exponent) {                             \
    if (exponent < 0 && base != 1 && base != -1) return 0;                            \
    return (S)tw_scalar_pow_u##BITS((U)base, (U)exponent);                            \
  }
TW_SCALAR_INTEGERS(32, int32_t, uint32_t)
TW_SCALAR_INTEGERS(64, int64_t, uint64_t)

#undef TW_SCALAR_FLOAT_DIVISION
#undef TW_SCALAR_INTEGERS
#endif
