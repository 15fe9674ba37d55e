// What `mma` and `wgmma` have in common.
#pragma once

#include "floats.h"

inline double element_of(const Type &type, uint64_t bits) {
  return type.is_float() ? value_of(type, bits) : int64_t(type.extend(bits));
}

// The elements of one operand, in the order in which a thread holds them.
struct Fragment {
  Type type;
  std::vector<Register> registers;

  int per_register() const { return 32 / type.bits; }
  int count() const { return registers.size() * per_register(); }
  double get(Warp &warp, int lane, int r, int within) const {
    return element_of(type, warp[registers[r]][lane] >> within * type.bits);
  }
};

// Tensor cores add more exactly than float32 does, and then round towards zero. How much more is unspecified.
// From float8 operands, Ada and Hopper keep only 13 bits of the fraction, so a long sum has to be carried on
// outside them. They also cut each term to the last bit of the largest one, which is not modelled.
inline uint64_t encode_sum(Type type, Type operands, double sum, bool saturates) {
  if (type.format == &F32 && operands.bits == 8)
    return F32.encode(sum, Rounding::TOWARDS_ZERO) & ~low_bits(23 - 13);
  if (type.is_float())
    return type.format->encode(sum, type.bits == 32 ? Rounding::TOWARDS_ZERO : Rounding::NEAREST_EVEN);
  return uint32_t(int64_t(saturates ? std::fmin(std::fmax(sum, -0x1p31), 0x1p31 - 1) : sum));
}
