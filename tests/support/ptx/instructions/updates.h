// How an atomic or a reducing copy combines a value with the one in memory.
#pragma once

#include "floats.h"

using U = uint64_t;

inline U float_sum(Type type, U a, U b, bool is_global) {
  if (type.bits == 64) return to_bits(from_bits<double>(a) + from_bits<double>(b));
  // In global memory, float32 subnormals are flushed.
  if (type.bits == 32 && is_global)
    return flushed(type, float_sum(type, flushed(type, a), flushed(type, b), false));
  U sums = 0;
  for (int shift = 0; shift < type.bits * type.elements; shift += type.bits)
    sums |= type.format->encode(value_of(type, a >> shift) + value_of(type, b >> shift)) << shift;
  return sums;
}

// From the old value, the operands, and whether it is in global memory.
using Update = std::function<U(U old, U b, U c, bool is_global)>;

inline Update take_update(Instruction &in, Type type) {
  const auto less = [=](U a, U b) { return type.is_signed() ? int64_t(a) < int64_t(b) : a < b; };
  if (type.is_float()) {
    in.require("add");
    if (type.bits == 16) in.require("noftz");
    return [=](U old, U b, U, bool is_global) { return float_sum(type, old, b, is_global); };
  }
  if (in.take("add")) return [](U old, U b, U, bool) { return old + b; };
  if (in.take("and")) return [](U old, U b, U, bool) { return old & b; };
  if (in.take("or")) return [](U old, U b, U, bool) { return old | b; };
  if (in.take("xor")) return [](U old, U b, U, bool) { return old ^ b; };
  if (in.take("min")) return [=](U old, U b, U, bool) { return less(b, old) ? b : old; };
  if (in.take("max")) return [=](U old, U b, U, bool) { return less(old, b) ? b : old; };
  if (in.take("exch")) return [](U, U b, U, bool) { return b; };
  in.require("cas");
  return [](U old, U b, U c, bool) { return old == b ? c : old; };
}
