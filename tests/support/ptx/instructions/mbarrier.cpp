// The instructions on an mbarrier. Its state is in asynchronous.h.
#include "memory.h"

namespace {

Address take_barrier(Instruction &in, size_t at) {
  in.require("b64");
  return in.address(at, in.take_space());
}

// Returns whether it is relaxed.
bool take_semantics(Instruction &in) {
  in.take_one_of({"cta", "cluster"});
  return in.take_one_of({"release", "acquire", "relaxed"}) == "relaxed";
}

std::shared_ptr<Mbarrier> barrier_at(Warp &warp, int lane, const Address &at) {
  return Mbarrier::at(warp, lane, at.space, warp.address(at, lane));
}

int64_t checked_count(Warp &warp, int lane, Register count, int64_t least) {
  const int64_t value = uint32_t(warp[count][lane]);
  if (value < least || value > Mbarrier::MAX_COUNT)
    warp.fault(ILLEGAL_INSTRUCTION, lane, text("the count %ld is out of range", value));
  return value;
}

Action initialise(Instruction &in) {
  return [at = take_barrier(in, 0), count = in.value(1)](Warp &warp) {
    for (int lane : each(warp.active)) {
      const Place place = locate_shared(warp, lane, at.space, warp.address(at, lane), 8, 8);
      store(warp, lane, place, &Mbarrier::MARK, 8);
      place.block->mbarriers[place.address] =
          std::make_shared<Mbarrier>(warp.cluster, checked_count(warp, lane, count, 1));
    }
  };
}

Action invalidate(Instruction &in) {
  return [at = take_barrier(in, 0)](Warp &warp) {
    for (int lane : each(warp.active)) {
      barrier_at(warp, lane, at);
      store(warp, lane, locate_shared(warp, lane, at.space, warp.address(at, lane), 8, 8), &POISON, 8);
    }
  };
}

// The last operand is a count of arrivals, or of bytes with `.expect_tx`. The state that it returns is the
// phase.
template <bool DROPS>
Action arrive(Instruction &in) {
  const bool expects_bytes = in.take("expect_tx"), is_relaxed = take_semantics(in),
             has_count = in.operands.size() == 3;
  if (expects_bytes) in.expect_operands(3);
  return [=, state = in.value(0), at = take_barrier(in, 1), count = in.value(has_count ? 2 : 0)](Warp &warp) {
    for (int lane : each(warp.active)) {
      const auto barrier = barrier_at(warp, lane, at);
      const int64_t arrivals = has_count && !expects_bytes ? checked_count(warp, lane, count, 1) : 1;
      if (expects_bytes) barrier->add_bytes(checked_count(warp, lane, count, 0));
      if (DROPS) barrier->expected -= arrivals;
      warp[state][lane] = barrier->phase;
      warp.release(1u << lane, barrier->released, is_relaxed);
      barrier->arrive(warp, lane, arrivals);
    }
  };
}

template <int SIGN>
Action add_bytes(Instruction &in) {
  take_semantics(in);
  return [at = take_barrier(in, 0), bytes = in.value(1)](Warp &warp) {
    for (int lane : each(warp.active))
      barrier_at(warp, lane, at)->add_bytes(SIGN * checked_count(warp, lane, bytes, 0));
  };
}

// `try_wait` never times out here, and `test_wait` never blocks.
template <bool BLOCKS>
Action wait(Instruction &in) {
  const bool is_relaxed = take_semantics(in);
  in.take("parity");  // a state has the parity in the same bit
  return [=, result = in.value(0), at = take_barrier(in, 1), phase = in.value(2)](Warp &warp) {
    std::map<std::pair<std::shared_ptr<Mbarrier>, int>, Lanes> waiters;
    for (int lane : each(warp.active))
      waiters[{barrier_at(warp, lane, at), warp[phase][lane] & 1}] |= 1u << lane;
    for (const auto &entry : waiters) {
      const auto test = [=, &warp, barrier = entry.first.first, parity = entry.first.second,
                         lanes = entry.second] {
        const bool is_over = barrier->await(parity);
        if (is_over && !is_relaxed) warp.acquire(lanes, barrier->completed);
        for (int lane : each(lanes)) warp[result][lane] = is_over;
        return is_over;
      };
      if (BLOCKS) warp.wait_until(entry.second, test);
      else if (!test()) warp.yield();
    }
  };
}

const Opcodes OPCODES = {
    {"mbarrier.init", initialise},        {"mbarrier.inval", invalidate},
    {"mbarrier.arrive", arrive<false>},   {"mbarrier.arrive_drop", arrive<true>},
    {"mbarrier.expect_tx", add_bytes<1>}, {"mbarrier.complete_tx", add_bytes<-1>},
    {"mbarrier.try_wait", wait<true>},    {"mbarrier.test_wait", wait<false>},
};

}  // namespace
