// The transcendental routines that serve both float widths. vector_math.h includes this file once for each,
// having defined TW_P (the one-register type), TW_E (its element), TW_ROUTINE and TW_BY_WIDTH(f32, f64).

#define TW_F TW_PASTE(tw_, TW_P)
#define TW_U TW_PASTE(TW_BITS_, TW_P)
#define TW_OWN(name) TW_PASTE(name##_, TW_P)
#define TW_K(value) ((TW_E)(value) - (TW_F){0})
#define TW_MAD TW_OWN(tw_multiply_add)
#define TW_IF TW_OWN(tw_select)
#define TW_SIZE(x) ((TW_F)((TW_U)(x) & ~TW_OWN(TW_SIGN)))
#define TW_SIGN_BIT(x) ((TW_U)(x) & TW_OWN(TW_SIGN))
#define TW_DATA(name) TW_OWN(tw_##name##_table)
#define TW_POLYNOMIAL(name, x) TW_OWN(tw_horner)(x, TW_DATA(name), TW_COUNT(TW_DATA(name)))
#define TW_FRACTION_BITS TW_BY_WIDTH(23, 52)
#define TW_BIAS TW_BY_WIDTH(127, 1023)
// Adding this rounds to a whole number, and leaves that number in the lowest bits.
#define TW_SHIFTER TW_BY_WIDTH(0x1.8p23f, 0x1.8p52)
#define TW_POWER_OF_TWO(biased) ((TW_F)((TW_U)(biased) << TW_FRACTION_BITS))

TW_INLINE TW_F TW_OWN(tw_horner)(TW_F x, const TW_E *coefficients, int count) {
  TW_F sum = TW_K(coefficients[count - 1]);
  _Pragma("GCC unroll 32") for (int k = count - 2; k >= 0; k--) sum = TW_MAD(sum, x, TW_K(coefficients[k]));
  return sum;
}

// Splits x into n ln 2 + r, with n + bias in the lowest bits of *biased. An f32 caller that is insensitive
// to r when n is large can do without the second piece of ln 2.
TW_INLINE TW_F TW_OWN(tw_reduce_by_ln2)(TW_F x, int bias, int precise, TW_F *biased) {
  *biased = TW_MAD(x, TW_K(TW_DATA(log2_e)[0]), TW_K(TW_SHIFTER + bias));
  TW_F n = *biased - (TW_SHIFTER + bias);
  TW_F r = TW_MAD(n, TW_K(-TW_DATA(ln2)[0]), x);
  return TW_BY_WIDTH(precise, 1 | precise) ? TW_MAD(n, TW_K(-TW_DATA(ln2)[1]), r) : r;
}
TW_INLINE TW_F TW_OWN(tw_reduced_expm1)(TW_F r) { return TW_MAD(TW_POLYNOMIAL(exp, r), r * r, r); }

// 2^n e^r, where n carries twice the bias: two factors reach both the subnormals and infinity.
TW_INLINE TW_F TW_OWN(tw_scaled_exp)(TW_F r, TW_F biased) {
  TW_F value = TW_MAD(TW_MAD(TW_POLYNOMIAL(exp, r), r, TW_K(1)), r, TW_K(1));
  TW_U half = (TW_U)biased >> 1;
  return value * TW_POWER_OF_TWO(half) * TW_POWER_OF_TWO((TW_U)biased - half);
}

// Lanes that underflow compute e^0 and are cleared, as an underflowing product is slow on some processors.
TW_ROUTINE TW_F TW_OWN(tw_portable_exp)(TW_F x) {
  // While every result is normal, one power of two gives the same bits as the two below.
  if (TW_LIKELY(!TW_ANY(TW_SIZE(x) > TW_BY_WIDTH(87.0f, 708.0)))) {
    TW_F biased, r = TW_OWN(tw_reduce_by_ln2)(x, TW_BIAS, 1, &biased);
    return TW_MAD(TW_MAD(TW_POLYNOMIAL(exp, r), r, TW_K(1)), r, TW_K(1)) * TW_POWER_OF_TWO(biased);
  }
  TW_U live = ~(TW_U)(x < TW_BY_WIDTH(-104.0f, -746.0));
  x = TW_OWN(TW_LESSER)(TW_K(TW_BY_WIDTH(89, 710)), (TW_F)((TW_U)x & live));
  TW_F biased, r = TW_OWN(tw_reduce_by_ln2)(x, 2 * TW_BIAS, 1, &biased);
  return (TW_F)((TW_U)TW_OWN(tw_scaled_exp)(r, biased) & live);
}
TW_ROUTINE TW_F TW_OWN(tw_portable_exp2)(TW_F x) {
  TW_U live = ~(TW_U)(x < TW_BY_WIDTH(-150.0f, -1075.0));
  x = TW_OWN(TW_LESSER)(TW_K(TW_BIAS + 1), (TW_F)((TW_U)x & live));
  TW_F biased = x + (TW_SHIFTER + 2 * TW_BIAS);
  TW_F r = (x - (biased - (TW_SHIFTER + 2 * TW_BIAS))) * (TW_DATA(ln2)[0] + TW_DATA(ln2)[1]);
  return (TW_F)((TW_U)TW_OWN(tw_scaled_exp)(r, biased) & live);
}

// Works on half of the result, whose power of two cannot overflow.
TW_ROUTINE TW_F TW_OWN(tw_expm1)(TW_F x) {
  TW_F bounded = TW_OWN(TW_GREATER)(TW_K(-40), x);
  bounded = TW_OWN(TW_LESSER)(TW_K(TW_BY_WIDTH(89, 710)), bounded);
  TW_F biased, r = TW_OWN(tw_reduce_by_ln2)(bounded, TW_BIAS - 1, 1, &biased);
  TW_F scale = TW_POWER_OF_TWO(biased);
  TW_F half = TW_MAD(scale, TW_OWN(tw_reduced_expm1)(r), scale - 0.5f);
  return TW_IF(TW_SIZE(x) < 0x1p-60f, x, half + half);
}

// tanh x = t / (t + 2), where t = e^2x - 1.
TW_ROUTINE TW_F TW_OWN(tw_portable_tanh)(TW_F x) {
  TW_F size = TW_OWN(TW_LESSER)(TW_K(20), TW_SIZE(x));
  TW_F biased, r = TW_OWN(tw_reduce_by_ln2)(size + size, TW_BIAS, 0, &biased);
  TW_F scale = TW_POWER_OF_TWO(biased);
  TW_F t = TW_MAD(scale, TW_OWN(tw_reduced_expm1)(r), scale - 1);
  return (TW_F)((TW_U)(t / (t + 2)) | TW_SIGN_BIT(x));
}

// An odd polynomial below 1, and above it one for the logarithm of 1 - erf x.
TW_ROUTINE TW_F TW_OWN(tw_portable_erf)(TW_F x) {
  TW_F size = TW_OWN(TW_LESSER)(TW_K(TW_BY_WIDTH(4, 6)), TW_SIZE(x));
  TW_F near = TW_MAD(TW_POLYNOMIAL(erf_near, size * size), size, size);
  TW_F biased, r = TW_OWN(tw_reduce_by_ln2)(TW_POLYNOMIAL(erf_far, size - 1), TW_BIAS, 0, &biased);
  TW_F tail = TW_MAD(TW_MAD(TW_POLYNOMIAL(exp, r), r, TW_K(1)), r, TW_K(1));
  TW_F far = TW_MAD(-tail, TW_POWER_OF_TWO(biased), TW_K(1));
  return (TW_F)((TW_U)TW_IF(size >= 1, far, near) | TW_SIGN_BIT(x));
}

// x = 2^exponent (1 + f) with 1 + f within a factor of sqrt 2 from 1, and ln(1 + f) = f - excess.
typedef struct { TW_F exponent, f, excess; } TW_OWN(tw_log_parts);
TW_INLINE TW_OWN(tw_log_parts) TW_OWN(tw_split_log)(TW_F x) {
  __auto_type subnormal = x < TW_BY_WIDTH(0x1p-126f, 0x1p-1022);
  TW_U least = (TW_U)TW_K(0.70710678);
  TW_U bits = (TW_U)TW_IF(subnormal, x * 0x1p60f, x) + ((TW_U)TW_K(1) - least);
  TW_U biased = bits >> TW_FRACTION_BITS;
  TW_F exponent = (TW_F)(biased | (TW_U)TW_K(TW_SHIFTER)) -
                  TW_IF(subnormal, TW_K(TW_SHIFTER + TW_BIAS + 60), TW_K(TW_SHIFTER + TW_BIAS));
  TW_F f = (TW_F)((bits & TW_BY_WIDTH(0x7fffffu, 0xfffffffffffffull)) + least) - 1;
  // ln(1 + f) = 2 atanh s, and 2 s = f - s f.
  TW_F s = f / (f + 2), z = s * s;
  return (TW_OWN(tw_log_parts)){exponent, f, s * TW_MAD(-z, TW_POLYNOMIAL(log, z), f)};
}
TW_INLINE TW_F TW_OWN(tw_finish_log)(TW_F x, TW_F value) {
  TW_F special = TW_IF(x == 0, TW_K(-__builtin_inf()), (TW_F)((TW_U)x | (TW_U)(x < 0)));
  return TW_IF((x > 0) & (x < __builtin_inff()), value, special);
}
TW_INLINE TW_F TW_OWN(tw_natural_log)(TW_OWN(tw_log_parts) parts) {
  TW_F small = TW_MAD(parts.exponent, TW_K(TW_DATA(ln2)[1]), -parts.excess);
  return TW_MAD(parts.exponent, TW_K(TW_DATA(ln2)[0]), parts.f + small);
}
// The logarithm to another base, given the two pieces of that logarithm of 2 and of e.
TW_INLINE TW_F TW_OWN(tw_based_log)(TW_F x, TW_E of_2, TW_E of_2_rest, const TW_E *of_e) {
  TW_OWN(tw_log_parts) parts = TW_OWN(tw_split_log)(x);
  TW_F small = TW_MAD(parts.excess, TW_K(-of_e[0]), parts.f * of_e[1]);
  if (of_2_rest != 0) small = TW_MAD(parts.exponent, TW_K(of_2_rest), small);
  return TW_OWN(tw_finish_log)(x, TW_MAD(parts.exponent, TW_K(of_2), TW_MAD(parts.f, TW_K(of_e[0]), small)));
}
TW_ROUTINE TW_F TW_OWN(tw_portable_log)(TW_F x) {
  return TW_OWN(tw_finish_log)(x, TW_OWN(tw_natural_log)(TW_OWN(tw_split_log)(x)));
}
TW_ROUTINE TW_F TW_OWN(tw_log2)(TW_F x) { return TW_OWN(tw_based_log)(x, 1, 0, TW_DATA(log2_e)); }
TW_ROUTINE TW_F TW_OWN(tw_log10)(TW_F x) {
  return TW_OWN(tw_based_log)(x, TW_DATA(log10_2)[0], TW_DATA(log10_2)[1], TW_DATA(log10_e));
}
// What the sum 1 + x rounds away comes back through the derivative.
TW_ROUTINE TW_F TW_OWN(tw_log1p)(TW_F x) {
  TW_F sum = x + 1;
  TW_OWN(tw_log_parts) parts = TW_OWN(tw_split_log)(sum);
  parts.excess -= (x - (sum - 1)) / sum;
  return (TW_F)((TW_U)TW_OWN(tw_finish_log)(sum, TW_OWN(tw_natural_log)(parts)) | TW_SIGN_BIT(x));
}

#define TW_MAX_ANGLE 0x1p20f
TW_OUTLINE __attribute__((cold)) TW_F TW_OWN(tw_mend_large_angles)(TW_F x, int cosine, TW_F value) {
  for (unsigned l = 0; l < sizeof x / sizeof x[0]; l++)
    if (__builtin_fabs(x[l]) > TW_MAX_ANGLE)
      value[l] = cosine ? __builtin_cos(x[l]) : __builtin_sin(x[l]);
  return value;
}
// |x| = n pi/2 + r; the cosine is the sine a quarter turn later.
TW_INLINE TW_F TW_OWN(tw_sine_or_cosine)(TW_F x, int cosine) {
  TW_F size = TW_SIZE(x), r = size;
  TW_F shifted = TW_MAD(size, TW_K(0.6366197723675814), TW_K(TW_SHIFTER)), n = shifted - TW_SHIFTER;
  _Pragma("GCC unroll 4") for (int k = 0; k < TW_COUNT(TW_DATA(half_pi)); k++)
    r = TW_MAD(n, TW_K(-TW_DATA(half_pi)[k]), r);
  TW_F z = r * r;
  TW_U quarter = (TW_U)shifted + (cosine ? 1 : 0);
  TW_F value = TW_IF((quarter & 1) == 0, TW_MAD(TW_POLYNOMIAL(sin, z) * z, r, r),
                     TW_MAD(TW_POLYNOMIAL(cos, z), z, TW_K(1)));
  TW_U flip = quarter << TW_BY_WIDTH(30, 62);
  value = (TW_F)((TW_U)value ^ TW_SIGN_BIT(cosine ? flip : flip ^ (TW_U)x));
  if (TW_LIKELY(!TW_ANY(size > TW_MAX_ANGLE))) return value;
  return TW_OWN(tw_mend_large_angles)(x, cosine, value);
}
TW_ROUTINE TW_F TW_OWN(tw_sin)(TW_F x) { return TW_OWN(tw_sine_or_cosine)(x, 0); }
TW_ROUTINE TW_F TW_OWN(tw_cos)(TW_F x) { return TW_OWN(tw_sine_or_cosine)(x, 1); }

TW_ROUTINE TW_F TW_OWN(tw_nextafter)(TW_F x, TW_F toward) {
  TW_U stepped = (TW_U)x + ((TW_U)((x < toward) ^ (x > 0)) | 1);
  TW_F next = TW_IF(x == 0, (TW_F)(TW_SIGN_BIT(toward) | 1), (TW_F)stepped);
  return TW_IF((x != x) | (toward != toward), x + toward, TW_IF(x == toward, toward, next));
}

#undef TW_P
#undef TW_E
#undef TW_ROUTINE
#undef TW_BY_WIDTH
#undef TW_OWN
