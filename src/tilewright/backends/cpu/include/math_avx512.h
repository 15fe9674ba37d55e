// The hottest f32 routines on AVX-512, where one instruction looks up a table of 32. Part of vector_math.h.

#define TW_NOT_LESS 5
#define TW_MANTISSA_OR_NAN 0xc  // in [1, 2), and NaN for a negative number

// Only the lowest five bits of an index count.
TW_INLINE tw_f32 tw_lookup(const float *table, tw_i32 index) {
  return TW_LOOKUP_32(tw_load_f32(table, TW_ALL), tw_load_f32(table + 16, TW_ALL), index);
}

// Adding this rounds to a multiple of 1/32, and leaves the number of 32nds in the lowest bits.
#define TW_SHIFTER_32NDS 0x1.8p18f

// 2^n e^r. Lanes with x below the least are masked off, so they take no slow path for underflow.
TW_INLINE tw_f32 tw_exp_from_table(tw_f32 x, float least, tw_f32 shifted, tw_f32 n, tw_f32 r) {
  tw_f32 power = tw_lookup(tw_exp_powers_table_f32, (tw_i32)shifted);
  tw_f32 value = tw_fma_f32(power, tw_horner_f32(r, tw_exp_step_table_f32, 2) * r, power);
  uint16_t live = TW_COMPARE_f32(x, tw_splat_f32(least), TW_NOT_LESS);
  return __builtin_ia32_scalefps512_mask(value, n, (tw_f32){0}, live, TW_CURRENT_ROUNDING);
}
TW_INLINE tw_f32 tw_exp_f32(tw_f32 x) {
  x = TW_LESSER_f32(tw_splat_f32(89), x);
  tw_f32 shifted = tw_fma_f32(x, tw_splat_f32(tw_log2_e_table_f32[0]), tw_splat_f32(TW_SHIFTER_32NDS));
  tw_f32 n = shifted - TW_SHIFTER_32NDS;
  tw_f32 r = tw_fma_f32(n, tw_splat_f32(-tw_ln2_table_f32[0]), x);
  r = tw_fma_f32(n, tw_splat_f32(-tw_ln2_table_f32[1]), r);
  return tw_exp_from_table(x, -104, shifted, n, r);
}
TW_INLINE tw_f32 tw_exp2_f32(tw_f32 x) {
  x = TW_LESSER_f32(tw_splat_f32(128), x);
  tw_f32 shifted = x + TW_SHIFTER_32NDS, n = shifted - TW_SHIFTER_32NDS;
  return tw_exp_from_table(x, -150, shifted, n, (x - n) * tw_ln2_table_f32[0]);
}

// The two instructions that take x apart also settle zeros, infinity, negative numbers and subnormals.
TW_INLINE tw_f32 tw_log_f32(tw_f32 x) {
  tw_f32 mantissa = __builtin_ia32_getmantps512_mask(x, TW_MANTISSA_OR_NAN, x, -1, TW_CURRENT_ROUNDING);
  tw_f32 exponent = __builtin_ia32_getexpps512_mask(x, x, -1, TW_CURRENT_ROUNDING);
  tw_i32 index = (tw_i32)mantissa >> 18;
  tw_f32 r = tw_fma_f32(mantissa, tw_lookup(tw_log_reciprocals_table_f32, index), tw_splat_f32(-1));
  tw_f32 coarse =
      tw_fma_f32(exponent, tw_splat_f32(tw_ln2_table_f32[0]), tw_lookup(tw_log_values_table_f32, index));
  return tw_fma_f32(tw_fma_f32(tw_horner_f32(r, tw_log_step_table_f32, 3), r, tw_splat_f32(1)), r, coarse);
}

// An odd function that tends to 1, from a polynomial around each of 32 multiples of a step.
TW_INLINE tw_f32 tw_odd_piecewise(tw_f32 x, float step, const float *pieces, int count) {
  tw_f32 size = TW_LESSER_f32(tw_splat_f32(31 * step), tw_abs_f32(x));
  tw_f32 shifted = tw_fma_f32(size, tw_splat_f32(1 / step), tw_splat_f32(0x1.8p23f));
  tw_f32 r = tw_fma_f32(shifted - 0x1.8p23f, tw_splat_f32(-step), size);
  tw_f32 sum = tw_lookup(pieces + 32 * (count - 1), (tw_i32)shifted);
  _Pragma("GCC unroll 8") for (int k = count - 2; k >= 0; k--)
    sum = tw_fma_f32(sum, r, tw_lookup(pieces + 32 * k, (tw_i32)shifted));
  return (tw_f32)((tw_u32)sum | ((tw_u32)x & TW_SIGN_f32));
}
#define TW_ODD_PIECEWISE(name)                                                              \
  TW_INLINE tw_f32 tw_##name##_f32(tw_f32 x) {                                              \
    return tw_odd_piecewise(x, tw_##name##_step_table_f32[0], tw_##name##_pieces_table_f32, \
                            TW_COUNT(tw_##name##_pieces_table_f32) / 32);                   \
  }
TW_ODD_PIECEWISE(tanh)
TW_ODD_PIECEWISE(erf)
