// Moves, logic, shifts and bit fields.
#include "machine.h"

namespace {

using U = uint64_t;

// `mov` also packs a list into one register, and unpacks it. The first item has the lowest bits.
Action move(Instruction &in) {
  const Type type = in.take_type();
  const std::vector<Register> results = in.list(0), sources = in.list(1);
  if (results.size() == 1 && sources.size() == 1) return lanewise(in, [](U a) { return a; });
  in.expect_operands(2);
  const int source_bits = 8 * type.bytes() / sources.size(), result_bits = 8 * type.bytes() / results.size();
  return [=](Warp &warp) {
    for (int lane : each(warp.active)) {
      U whole = 0;
      for (size_t at = 0; at < sources.size(); at++)
        whole |= (warp[sources[at]][lane] & low_bits(source_bits)) << at * source_bits;
      for (size_t at = 0; at < results.size(); at++) warp[results[at]][lane] = whole >> at * result_bits;
    }
  };
}

template <class Operator>
Action logic(Instruction &in) {
  in.take_type();
  return lanewise(in, Operator());
}

Action select(Instruction &in) {
  in.take_type();
  return lanewise(in, [](U yes, U no, U condition) { return condition & 1 ? yes : no; });
}

// Bit `4a + 2b + c` of the table is the result for the bits a, b and c.
Action look_up(Instruction &in) {
  in.require("b32");
  return lanewise(in, [](U a, U b, U c, U table) {
    U result = 0;
    for (int row = 0; row < 8; row++)
      if (table >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
    return result;
  });
}

// A shift by more than the width is one by the width.
Action shift_left(Instruction &in) {
  in.take_type();
  return lanewise(in, [](U a, uint32_t count) { return count < 64 ? a << count : 0; });
}

Action shift_right(Instruction &in) {
  return lanewise(in, [type = in.take_type()](U a, uint32_t count) -> U {
    if (type.is_signed()) return int64_t(type.extend(a)) >> std::min(count, 63u);
    return count < 64 ? type.extend(a) >> count : 0;
  });
}

Action funnel_shift(Instruction &in) {
  const bool is_left = in.take("l"), clamps = in.take("clamp");
  if (!is_left) in.require("r");
  if (!clamps) in.require("wrap");
  in.require("b32");
  return lanewise(in, [=](uint32_t low, U high, uint32_t count) {
    count = clamps ? std::min(count, 32u) : count % 32;
    const U both = high << 32 | low;
    return is_left ? both << count >> 32 : both >> count;
  });
}

Action extract_field(Instruction &in) {
  return lanewise(in, [type = in.take_type()](U a, uint8_t start, uint8_t length) -> U {
    if (!length) return 0;
    const int within = std::max(std::min<int>(length, type.bits - start), 0);
    const U field = within ? a >> start & low_bits(within) : 0;
    const bool is_negative = type.is_signed() && a >> std::min(start + length - 1, type.bits - 1) & 1;
    return is_negative ? field | ~low_bits(within) : field;
  });
}

Action insert_field(Instruction &in) {
  in.take_type();
  return lanewise(in, [](U field, U into, uint8_t start, uint8_t length) {
    if (start >= 64) return into;
    const U mask = low_bits(length) << start;
    return (into & ~mask) | (field << start & mask);
  });
}

// Each digit of the selector names one of eight bytes, and its top bit asks for that byte's sign.
Action permute(Instruction &in) {
  in.require("b32");
  return lanewise(in, [](uint32_t low, U high, U selector) {
    U result = 0;
    for (int at = 0; at < 4; at++, selector >>= 4) {
      const int8_t byte = (high << 32 | low) >> 8 * (selector & 7);
      result |= U(uint8_t(selector & 8 ? byte >> 7 : byte)) << 8 * at;
    }
    return result;
  });
}

Action count_ones(Instruction &in) {
  return lanewise(in, [type = in.take_type()](U a) { return __builtin_popcountll(type.extend(a)); });
}

int significant_bits(U a) { return a ? 64 - __builtin_clzll(a) : 0; }

Action count_leading_zeros(Instruction &in) {
  return lanewise(in, [type = in.take_type()](U a) { return type.bits - significant_bits(type.extend(a)); });
}

Action find_top_bit(Instruction &in) {
  return lanewise(in, [type = in.take_type(), gives_shift = in.take("shiftamt")](U a) {
    a = type.extend(a);
    const int count = significant_bits(type.is_signed() && int64_t(a) < 0 ? ~a : a);
    return count && gives_shift ? type.bits - count : count - 1;
  });
}

Action reverse(Instruction &in) {
  return lanewise(in, [bits = in.take_type().bits](U a) {
    U result = 0;
    for (int at = 0; at < bits; at++) result = result << 1 | (a >> at & 1);
    return result;
  });
}

const Opcodes OPCODES = {
    {"mov", move},
    {"and", logic<std::bit_and<U>>},
    {"or", logic<std::bit_or<U>>},
    {"xor", logic<std::bit_xor<U>>},
    {"not", logic<std::bit_not<U>>},
    {"selp", select},
    {"lop3", look_up},
    {"shl", shift_left},
    {"shr", shift_right},
    {"shf", funnel_shift},
    {"bfe", extract_field},
    {"bfi", insert_field},
    {"prmt", permute},
    {"popc", count_ones},
    {"clz", count_leading_zeros},
    {"bfind", find_top_bit},
    {"brev", reverse},
};

}  // namespace
