// What the instructions on floats have in common.
#pragma once

#include <cfenv>
#include <cmath>

#include "machine.h"

// One element of a float type. A double holds each of them exactly.
inline double value_of(const Type &type, uint64_t bits) {
  if (type.format == &F32) return from_bits<float>(bits);
  return type.format ? type.format->decode(bits) : from_bits<double>(bits);
}

// For `.ftz`: a subnormal becomes the zero of its sign.
inline uint64_t flushed(const Type &type, uint64_t bits) {
  const uint64_t exponent =
      (bits & low_bits(type.bits - 1)) >> (type.format ? type.format->mantissa_bits : 52);
  return exponent ? bits : bits & 1ull << (type.bits - 1);
}

// A GPU has one NaN for the results of float32 arithmetic.
inline uint64_t result_bits(float x) { return x != x ? 0x7fffffff : to_bits(x); }

// For `.sat`, which takes NaN to zero.
template <class Float>
Float saturated(Float x) {
  return x > 0 ? std::min<Float>(x, 1) : 0;
}

// Runs the action with the host's own arithmetic in that rounding mode.
inline Action rounded(Rounding rounding, Action action) {
  if (rounding == Rounding::NEAREST_EVEN) return action;
  const int mode = rounding == Rounding::DOWN ? FE_DOWNWARD
                   : rounding == Rounding::UP ? FE_UPWARD
                                              : FE_TOWARDZERO;
  return [=](Warp &warp) {
    std::fesetround(mode);
    action(warp);
    std::fesetround(FE_TONEAREST);
  };
}
