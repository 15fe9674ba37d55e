// f32 functions computed in f64, whose spare range and precision let the textbook formulas stand.
// Part of vector_math.h.

#define TW_WIDENED_UNARY(name, formula)                                                        \
  static inline tw_f64h tw_widened_##name(tw_f64h x) { return formula; }                       \
  static inline tw_f32 tw_##name##_f32(tw_f32 x) {                                             \
    tw_f64 wide = tw_f32_to_f64(x);                                                            \
    return tw_f64_to_f32((tw_f64){tw_widened_##name(wide.low), tw_widened_##name(wide.high)}); \
  }
#define TW_WIDENED_BINARY(name)                                                                         \
  static inline tw_f32 tw_##name##_f32(tw_f32 a, tw_f32 b) {                                            \
    tw_f64 x = tw_f32_to_f64(a), y = tw_f32_to_f64(b);                                                  \
    return tw_f64_to_f32((tw_f64){tw_widened_##name(x.low, y.low), tw_widened_##name(x.high, y.high)}); \
  }
#define TW_WIDE(value) TW_CONSTANT(f64h, value)
#define TW_WIDE_ABS(x) TW_FLOAT_ABS(f64h, x)
#define TW_PI 3.141592653589793

static inline tw_f64h tw_widened_pow(tw_f64h x, tw_f64h y) {
  tw_f64h size = TW_WIDE_ABS(x), half = y * 0.5;
  tw_f64h power = tw_portable_exp2_f64h(y * tw_log2_f64h(size));
  power = tw_select_f64h((y == 0) | (x == 1) | ((x == -1) & (y == y)), TW_WIDE(1.0), power);
  tw_i64h whole = TW_ROUND_f64h(y, TW_NEAREST) == y;
  tw_i64h odd = whole & (TW_ROUND_f64h(half, TW_NEAREST) != half);
  tw_i64h undefined = ~whole & (x < 0) & (size < __builtin_inf());
  return (tw_f64h)((tw_i64h)power | ((tw_i64h)x & odd & INT64_MIN) | undefined);
}
TW_WIDENED_BINARY(pow)

static inline tw_f64h tw_widened_hypot(tw_f64h x, tw_f64h y) {
  tw_f64h squares = x * x + y * y, infinity = TW_WIDE(__builtin_inf());
  return tw_select_f64h((x * x == infinity) | (y * y == infinity), infinity, TW_SQRT_f64h(squares));
}
TW_WIDENED_BINARY(hypot)

static inline tw_f64h tw_widened_atan2(tw_f64h y, tw_f64h x) {
  tw_f64h rise = TW_WIDE_ABS(y), run = TW_WIDE_ABS(x);
  tw_i64h steep = rise > run;
  tw_f64h slope = tw_select_f64h(steep, run, rise) / tw_select_f64h(steep, rise, run);
  // Two zeros have a slope of 0, and two infinities a slope of 1.
  slope = tw_select_f64h(rise == run, tw_select_f64h(run == 0, run, TW_WIDE(1.0)), slope);
  tw_f64h angle =
      slope * tw_horner_f64h(slope * slope, tw_atan_single_table_f64h, TW_COUNT(tw_atan_single_table_f64h));
  angle = tw_select_f64h(steep, TW_PI / 2 - angle, angle);
  return TW_COPYSIGN(f64h, tw_select_f64h((tw_i64h)x < 0, TW_PI - angle, angle), y);
}
TW_WIDENED_BINARY(atan2)

TW_INLINE tw_f64h tw_wide_sqrt(tw_f64h x) { return TW_SQRT_f64h(x); }
TW_INLINE tw_f64h tw_sinh_of_size(tw_f64h size) {
  tw_f64h t = tw_expm1_f64h(size);
  return 0.5 * (t + 1 / (1 + 1 / t));
}
TW_INLINE tw_f64h tw_mean_with_reciprocal(tw_f64h x) { return 0.5 * (x + 1 / x); }
TW_INLINE tw_f64h tw_asinh_of_size(tw_f64h size) {
  tw_f64h reciprocal = 1 / size;
  return tw_log1p_f64h(size + size / (reciprocal + tw_wide_sqrt(1 + reciprocal * reciprocal)));
}
TW_WIDENED_UNARY(tan, tw_sin_f64h(x) / tw_cos_f64h(x))
TW_WIDENED_UNARY(atan, tw_widened_atan2(x, TW_WIDE(1.0)))
TW_WIDENED_UNARY(asin, tw_widened_atan2(x, tw_wide_sqrt(1 - x * x)))
TW_WIDENED_UNARY(acos, tw_widened_atan2(tw_wide_sqrt(1 - x * x), x))
TW_WIDENED_UNARY(sinh, TW_COPYSIGN(f64h, tw_sinh_of_size(TW_WIDE_ABS(x)), x))
TW_WIDENED_UNARY(cosh, tw_mean_with_reciprocal(tw_portable_exp_f64h(x)))
TW_WIDENED_UNARY(asinh, TW_COPYSIGN(f64h, tw_asinh_of_size(TW_WIDE_ABS(x)), x))
TW_WIDENED_UNARY(acosh, tw_portable_log_f64h(x + tw_wide_sqrt(x - 1) * tw_wide_sqrt(x + 1)))
TW_WIDENED_UNARY(atanh, 0.5 * tw_log1p_f64h(2 * x / (1 - x)))
