// Comparisons.
#include "floats.h"

namespace {

using U = uint64_t;

// A comparison is the set of outcomes for which it holds.
enum Outcome { LESS = 1, EQUAL = 2, GREATER = 4, UNORDERED = 8 };

template <class T>
int outcome(T a, T b) {
  return a < b ? LESS : a == b ? EQUAL : a > b ? GREATER : UNORDERED;
}

int take_comparison(Instruction &in) {
  static const std::pair<std::string, int> ordered[] = {
      {"eq", EQUAL},   {"ne", LESS | GREATER},  {"lt", LESS}, {"le", LESS | EQUAL},
      {"gt", GREATER}, {"ge", GREATER | EQUAL}, {"lo", LESS}, {"ls", LESS | EQUAL},
      {"hi", GREATER}, {"hs", GREATER | EQUAL},
  };
  for (const auto &[name, outcomes] : ordered) {
    if (in.take(name.c_str())) return outcomes;
    if (in.take((name + "u").c_str())) return outcomes | UNORDERED;
  }
  if (in.take("num")) return LESS | EQUAL | GREATER;
  in.require("nan");
  return UNORDERED;
}

// `setp.cmp[.and|.or|.xor] p[|q], a, b[, c]`. For a packed type, q is the result of the upper halves, and
// otherwise that of the opposite comparison.
Action set_predicate(Instruction &in) {
  const int wanted = take_comparison(in);
  const bool flushes = in.take("ftz");
  const std::string combiner = in.take_one_of({"and", "or", "xor"});
  const Type type = in.take_type();
  const auto holds = [=](U a, U b) -> bool {
    if (type.is_signed()) return wanted & outcome<int64_t>(type.extend(a), type.extend(b));
    if (!type.is_float()) return wanted & outcome(type.extend(a), type.extend(b));
    if (flushes) a = flushed(type, a), b = flushed(type, b);
    return wanted & outcome(value_of(type, a), value_of(type, b));
  };
  const std::vector<Register> results = in.list(0);
  if (combiner.empty() && results.size() == 1) return lanewise(in, holds);

  in.expect_operands(combiner.empty() ? 3 : 4);
  const Operand other = in.operands.back();
  return [=, a = in.value(1), b = in.value(2)](Warp &warp) {
    const Lanes others = warp.where(other.value, other.is_negated);
    for (int lane : each(warp.active)) {
      const U x = warp[a][lane], y = warp[b][lane];
      const bool both[] = {holds(x, y),
                           type.elements == 2 ? holds(x >> type.bits, y >> type.bits) : !holds(x, y)};
      for (size_t at = 0; at < results.size(); at++) {
        const bool p = both[at], c = has(others, lane);
        warp[results[at]][lane] = combiner == "and"   ? p && c
                                  : combiner == "or"  ? p || c
                                  : combiner == "xor" ? p != c
                                                      : p;
      }
    }
  };
}

Action test_property(Instruction &in) {
  const bool finite = in.take("finite"), infinite = in.take("infinite"), number = in.take("number");
  if (!finite && !infinite && !number) in.require("notanumber");
  return lanewise(in, [=, type = in.take_type()](U bits) {
    const double x = value_of(type, bits);
    return finite ? std::isfinite(x) : infinite ? std::isinf(x) : number != std::isnan(x);
  });
}

const Opcodes OPCODES = {{"setp", set_predicate}, {"testp", test_property}};

}  // namespace
