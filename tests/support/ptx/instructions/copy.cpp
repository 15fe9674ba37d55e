// `cp.async`: each thread's own copies from global to shared memory.
#include "memory.h"

namespace {

// With a fourth operand, only that many bytes are read, and zeros follow them.
Action start_copy(Instruction &in) {
  const uint32_t bytes = in.constant(2);
  if (bytes != 16 || !in.take("cg")) in.require("ca");
  if (bytes != 4 && bytes != 8 && bytes != 16) in.refuse("expected 4, 8 or 16 bytes");
  in.require("global");
  in.take_one_of({"L2::64B", "L2::128B", "L2::256B"});
  if (in.operands.size() > 4 || in.operands.back().bits == 1)
    in.refuse("expected a size as the last operand");
  const Address to = in.address(0, in.take_space()), from = in.address(1, Space::GLOBAL);
  return [=, size = in.value(in.operands.size() - 1)](Warp &warp) {
    for (int lane : each(warp.active)) {
      const uint32_t filled = warp[size][lane];
      if (filled > bytes)
        warp.fault(ILLEGAL_INSTRUCTION, lane, text("it reads %u bytes of %u", filled, bytes));
      const uint64_t source = warp.address(from, lane);
      const Span part = filled ? readable_part(warp, lane, source, filled, bytes) : Span{source, 0};
      const Place place = locate_shared(warp, lane, to.space, warp.address(to, lane), bytes, bytes);
      AsyncOperation copy(warp, 1u << lane, Proxy::GENERIC);
      copy.writes(place, bytes);
      copy.effect = [=] {
        if (part.size)
          std::memcpy(place.data + (part.start - source), reinterpret_cast<void *>(part.start), part.size);
        std::memset(place.data + filled, 0, bytes - filled);
      };
      warp.copies[lane].add(std::move(copy));
    }
  };
}

Action commit(Instruction &) {
  return [](Warp &warp) {
    for (int lane : each(warp.active)) warp.copies[lane].commit();
  };
}

Action await_groups(Instruction &in) {
  return [latest = in.constant(0)](Warp &warp) {
    for (int lane : each(warp.active)) warp.copies[lane].await(warp, 1u << lane, latest);
  };
}

Action await_all(Instruction &) {
  return [](Warp &warp) {
    for (int lane : each(warp.active))
      warp.copies[lane].commit(), warp.copies[lane].await(warp, 1u << lane, 0);
  };
}

const Opcodes OPCODES = {
    {"cp.async", start_copy},
    {"cp.async.commit_group", commit},
    {"cp.async.wait_group", await_groups},
    {"cp.async.wait_all", await_all},
};

}  // namespace
