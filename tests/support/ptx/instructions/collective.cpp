// Exchanges between the threads of a warp. None of them orders memory.
#include "machine.h"

namespace {

Register take_members(Instruction &in, size_t at) {
  in.require("sync"), in.expect_operands(at + 1);
  return *(in.members = in.value(at));
}

// The last operand but one has the mask of a segment's lanes in its second byte, and a limit in its first.
Action shuffle(Instruction &in) {
  const std::string mode = in.take_one_of({"up", "down", "bfly", "idx"});
  if (mode.empty()) in.refuse("expected a mode");
  in.require("b32");
  const Register members = take_members(in, 4), value = in.value(1), selector = in.value(2),
                 bounds = in.value(3);
  return [=, results = in.list(0), mode = mode[0]](Warp &warp) {
    const Values offered = warp[value];
    for (int lane : each(warp.active)) {
      const int b = warp[selector][lane] & 31, segment = warp[bounds][lane] >> 8 & 31;
      const int first = lane & segment, limit = first | (warp[bounds][lane] & 31 & ~segment);
      int source = mode == 'u'   ? lane - b
                   : mode == 'd' ? lane + b
                   : mode == 'b' ? lane ^ b
                                 : first | (b & ~segment);
      const bool is_in_range = mode == 'u' ? source >= limit : source <= limit;
      if (!is_in_range) source = lane;
      warp[results[0]][lane] = has(warp[members][lane] & warp.active, source) ? offered[source] : POISON;
      if (results.size() > 1) warp[results[1]][lane] = is_in_range;
    }
  };
}

Action vote(Instruction &in) {
  const bool all = in.take("all"), any = in.take("any"), agree = in.take("uni");
  if (all || any || agree) in.require("pred");
  else in.require("ballot"), in.require("b32");
  return [=, members = take_members(in, 2), result = in.value(0), condition = in.operand(1)](Warp &warp) {
    const Lanes holds = warp.where(condition.value, condition.is_negated);
    for (int lane : each(warp.active)) {
      const Lanes voters = warp[members][lane] & warp.active, ayes = holds & voters;
      warp[result][lane] = all ? ayes == voters : any ? ayes != 0 : agree ? !ayes || ayes == voters : ayes;
    }
  };
}

Action reduce(Instruction &in) {
  using Combiner = int64_t (*)(int64_t, int64_t);
  static const std::map<std::string, Combiner> combiners = {
      {"add", [](int64_t a, int64_t b) { return a + b; }},
      {"min", [](int64_t a, int64_t b) { return std::min(a, b); }},
      {"max", [](int64_t a, int64_t b) { return std::max(a, b); }},
      {"and", [](int64_t a, int64_t b) { return a & b; }},
      {"or", [](int64_t a, int64_t b) { return a | b; }},
      {"xor", [](int64_t a, int64_t b) { return a ^ b; }},
  };
  const std::string name = in.take_one_of({"add", "min", "max", "and", "or", "xor"});
  const Type type = in.take_type();
  if (name.empty() || type.is_float()) in.refuse("expected a reduction of integers");
  return [=, combine = combiners.at(name), members = take_members(in, 2), result = in.value(0),
          value = in.value(1)](Warp &warp) {
    const Values offered = warp[value];
    for (int lane : each(warp.active)) {
      int64_t total = type.extend(offered[lane]);
      for (int other : each(warp[members][lane] & warp.active & ~(1u << lane)))
        total = combine(total, type.extend(offered[other]));
      warp[result][lane] = total;
    }
  };
}

// The same mask always elects the same lane.
Action elect(Instruction &in) {
  const std::vector<Register> results = in.list(0);
  if (results.size() != 2) in.refuse("expected a register and a predicate");
  return [=, members = take_members(in, 1)](Warp &warp) {
    for (int lane : each(warp.active)) {
      const int leader = first_of(warp[members][lane] & warp.active);
      warp[results[0]][lane] = leader;
      warp[results[1]][lane] = lane == leader;
    }
  };
}

Action active_mask(Instruction &in) {
  return [result = in.value(0)](Warp &warp) {
    for (int lane : each(warp.active)) warp[result][lane] = warp.active;
  };
}

const Opcodes OPCODES = {
    {"shfl", shuffle}, {"vote", vote}, {"redux", reduce}, {"elect", elect}, {"activemask.b32", active_mask},
};

}  // namespace
