// `cvt`.
#include <algorithm>

#include "floats.h"

namespace {

using U = uint64_t;
using Wide = __int128;

Wide lowest(Type type) { return type.is_signed() ? -(Wide(1) << (type.bits - 1)) : 0; }
Wide highest(Type type) { return low_bits(type.bits - type.is_signed()); }
Wide integer_of(Type type, U bits) {
  return type.is_signed() ? Wide(int64_t(type.extend(bits))) : Wide(type.extend(bits));
}

double to_whole(double x, Rounding rounding) {
  if (rounding == Rounding::NEAREST_EVEN) return std::nearbyint(x);
  return rounding == Rounding::DOWN ? std::floor(x) : rounding == Rounding::UP ? std::ceil(x) : std::trunc(x);
}

Action between_integers(Instruction &in, Type to, Type from) {
  if (!in.take("sat")) return lanewise(in, [=](U a) { return to.extend(from.extend(a)); });
  return lanewise(in, [=](U a) -> U { return std::clamp(integer_of(from, a), lowest(to), highest(to)); });
}

Action float_to_integer(Instruction &in, Type to, Type from) {
  const std::optional<Rounding> rounding = in.take_rounding("i");
  if (!rounding) in.refuse("expected a rounding to an integer");
  in.take("sat");  // it always saturates
  const U for_nan = from.bits == 64 || to.bits == 64 ? to.extend(1ull << (to.bits - 1)) : 0;
  return lanewise(in, [=, flushes = in.take("ftz")](U a) -> U {
    const double x = to_whole(value_of(from, flushes ? flushed(from, a) : a), *rounding);
    return x != x ? for_nan : std::clamp(Wide(std::clamp(x, -0x1p65, 0x1p65)), lowest(to), highest(to));
  });
}

Action integer_to_float(Instruction &in, Type to, Type from) {
  const std::optional<Rounding> rounding = in.take_rounding();
  if (!rounding) in.refuse("expected a rounding");
  if (!to.format) {
    const auto convert = [=](U a) {
      return to_bits(from.is_signed() ? double(int64_t(from.extend(a))) : double(from.extend(a)));
    };
    return rounded(*rounding, lanewise(in, convert));
  }
  return lanewise(in, [=](U a) {
    const Wide value = integer_of(from, a);
    U magnitude = value < 0 ? -value : value;
    // A double has room for all but the last 11 bits, of which it only matters whether any is set.
    if (magnitude >> 53 && magnitude & 0x7ff) magnitude = (magnitude & ~0x7ffull) | 0x800;
    return to.format->encode(value < 0 ? -double(magnitude) : double(magnitude), *rounding);
  });
}

Action between_floats(Instruction &in, Type to, Type from) {
  const std::optional<Rounding> whole = in.take_rounding("i");
  const Rounding rounding = in.take_rounding().value_or(Rounding::NEAREST_EVEN);
  const bool flushes = in.take("ftz"), saturates = in.take("sat"), rectifies = in.take("relu");
  const bool stays_finite = in.take("satfinite");
  const auto element = [=](U a) {
    double x = value_of(from, flushes && from.bits == 32 ? flushed(from, a) : a);
    if (whole) x = to_whole(x, *whole);
    if (saturates) x = saturated(x);
    if (rectifies && x <= 0) x = 0;
    const U bits = to.format ? to.format->encode(x, rounding, stays_finite) : to_bits(x);
    return flushes && to.bits == 32 ? flushed(to, bits) : bits;
  };
  if (to.elements == 1) return lanewise(in, element);
  if (from.elements == 2)
    return lanewise(in, [=](U a) { return element(a >> from.bits) << to.bits | element(a); });
  return lanewise(in, [=](U upper, U lower) { return element(upper) << to.bits | element(lower); });
}

Action convert(Instruction &in) {
  const Type to = in.take_type(), from = in.take_type();
  if (to.is_float()) return from.is_float() ? between_floats(in, to, from) : integer_to_float(in, to, from);
  return from.is_float() ? float_to_integer(in, to, from) : between_integers(in, to, from);
}

const Opcodes OPCODES = {{"cvt", convert}};

}  // namespace
