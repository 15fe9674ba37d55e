// Integer arithmetic.
#include "machine.h"

namespace {

using U = uint64_t;
// Holds every value of every integer type, and the bits of any product of two.
using Wide = __int128;

Wide widened(Type type, U value) {
  return type.is_signed() ? Wide(int64_t(type.extend(value))) : Wide(type.extend(value));
}

Type take_integer_type(Instruction &in) {
  const Type type = in.take_type();
  if (type.kind != Type::SIGNED && type.kind != Type::UNSIGNED) in.refuse("expected an integer type");
  return type;
}

// The part of a product that `.lo`, `.hi` or `.wide` asks for.
struct Multiplier {
  Type type;
  bool is_high, is_wide;

  explicit Multiplier(Instruction &in)
      : type(take_integer_type(in)), is_high(in.take("hi")), is_wide(in.take("wide")) {
    if (!is_high && !is_wide) in.require("lo");
  }
  U operator()(U a, U b) const {
    if (!is_high) return type.extend(a) * type.extend(b);
    return static_cast<unsigned __int128>(widened(type, a)) * widened(type, b) >> type.bits;
  }
};

// `left(warp, lane) ± last operand`, in a chain of instructions that pass on a carry or a borrow.
template <class Left>
Action with_carry(Instruction &in, Type type, bool subtracts, size_t last, Left left) {
  const bool takes_carry = in.opcode.back() == 'c', gives_carry = in.take("cc");
  in.expect_operands(last + 1);
  return [=, result = in.value(0), right = in.value(last), mask = low_bits(type.bits)](Warp &warp) {
    for (int lane : each(warp.active)) {
      const Wide change = Wide(warp[right][lane] & mask) + (takes_carry && has(warp.carries, lane));
      const Wide total = Wide(left(warp, lane) & mask) + (subtracts ? -change : change);
      warp[result][lane] = total;
      if (gives_carry) warp.carries = (warp.carries & ~(1u << lane)) | Lanes(total >> type.bits != 0) << lane;
    }
  };
}

bool uses_carry(const Instruction &in) {
  return in.opcode.back() == 'c' || (!in.modifiers.empty() && in.modifiers[0] == "cc");
}

template <bool SUBTRACTS>
Action add(Instruction &in) {
  const Type type = take_integer_type(in);
  if (!uses_carry(in)) return lanewise(in, [](U a, U b) { return SUBTRACTS ? a - b : a + b; });
  return with_carry(in, type, SUBTRACTS, 2,
                    [a = in.value(1)](Warp &warp, int lane) { return warp[a][lane]; });
}

Action add_halves(Instruction &in) {
  return lanewise(in, [](U a, U b) { return uint16_t(a + b) | ((a >> 16) + (b >> 16)) << 16; });
}

Action multiply(Instruction &in) { return lanewise(in, Multiplier(in)); }

Action multiply_add(Instruction &in) {
  const Multiplier times(in);
  if (!uses_carry(in)) return lanewise(in, [=](U a, U b, U c) { return times(a, b) + c; });
  const auto product = [=, a = in.value(1), b = in.value(2)](Warp &warp, int lane) {
    return times(warp[a][lane], warp[b][lane]);
  };
  return with_carry(in, times.type, false, 3, product);
}

// `c` plus the dot product of the COUNT parts of `a` and as many bytes of `b`.
template <int COUNT>
Action dot_product(Instruction &in) {
  const int first_byte = COUNT == 2 && in.take("hi") ? 2 : 0;
  if (COUNT == 2 && !first_byte) in.require("lo");
  const Type part = {take_integer_type(in).kind, 32 / COUNT}, byte = {take_integer_type(in).kind, 8};
  return lanewise(in, [=](U a, U b, U c) {
    for (int at = 0; at < COUNT; at++)
      c += part.extend(a >> at * part.bits) * byte.extend(b >> 8 * (first_byte + at));
    return c;
  });
}

template <class F>
Action on_values(Instruction &in, F f) {
  return lanewise(
      in, [f, type = take_integer_type(in)](U a, U b) -> U { return f(widened(type, a), widened(type, b)); });
}

// The result of a division by zero is unspecified.
Action divide(Instruction &in) {
  return on_values(in, [](Wide a, Wide b) { return b ? a / b : POISON; });
}
Action remainder(Instruction &in) {
  return on_values(in, [](Wide a, Wide b) { return b ? a % b : POISON; });
}
Action minimum(Instruction &in) {
  return on_values(in, [](Wide a, Wide b) { return a < b ? a : b; });
}
Action maximum(Instruction &in) {
  return on_values(in, [](Wide a, Wide b) { return a > b ? a : b; });
}

Action negate(Instruction &in) {
  take_integer_type(in);
  return lanewise(in, [](U a) { return -a; });
}

Action absolute(Instruction &in) {
  return lanewise(in, [type = take_integer_type(in)](U a) { return widened(type, a) < 0 ? -a : a; });
}

const Opcodes OPCODES = {
    {"add", add<false>},      {"addc", add<false>},      {"sub", add<true>},
    {"subc", add<true>},      {"mul", multiply},         {"mad", multiply_add},
    {"madc", multiply_add},   {"div", divide},           {"rem", remainder},
    {"min", minimum},         {"max", maximum},          {"neg", negate},
    {"abs", absolute},        {"add.s16x2", add_halves}, {"add.u16x2", add_halves},
    {"dp2a", dot_product<2>}, {"dp4a", dot_product<4>},
};

}  // namespace
