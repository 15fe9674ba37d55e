// The barriers of a warp, a block and a cluster, and fences.
// A GPU would stop waiting for a thread that has exited. CUDA C++ leaves that undefined, so here it is a
// fault.
#include <utility>

#include "machine.h"

namespace {

Action warp_barrier(Instruction &in) {
  in.expect_operands(1);
  return [members = *(in.members = in.value(0))](Warp &warp) {
    for (Lanes rest = warp.active; rest;) {
      const Lanes lanes = warp[members][first_of(rest)] & warp.active;
      const auto clock = std::make_shared<Clock>();
      warp.release(lanes, *clock);
      warp.adopt(lanes, clock);
      rest &= ~lanes;
    }
  };
}

// Returns the meeting that the warp has joined, and leaves the barrier free for the next once it is over.
std::shared_ptr<Meeting> arrive(Warp &warp, std::shared_ptr<Meeting> &barrier, uint32_t threads,
                                bool is_relaxed = false) {
  if (!barrier) (barrier = std::make_shared<Meeting>())->expected = threads;
  if (barrier->expected != threads)
    warp.fault(ILLEGAL_INSTRUCTION, 0,
               text("it counts %u threads, but another warp %u", threads, barrier->expected));
  warp.release(warp.active, barrier->clock, is_relaxed);
  barrier->arrived += WARP;
  return barrier->is_over() ? std::exchange(barrier, nullptr) : barrier;
}

Action block_barrier(Instruction &in) {
  const bool waits = in.take("sync"), has_count = in.operands.size() == 2;
  if (!waits) in.require("arrive"), in.expect_operands(2);
  in.take("cta"), in.take("aligned"), in.gather_whole_warp();
  return [=, name = in.value(0), count = in.value(has_count)](Warp &warp) {
    const uint32_t number = warp.uniform(name),
                   threads = has_count ? warp.uniform(count) : WARP * warp.block.warps.size();
    if (number >= warp.block.barriers.size() || !threads || threads % WARP)
      warp.fault(ILLEGAL_INSTRUCTION, 0, text("there is no barrier %u of %u threads", number, threads));
    const auto meeting = arrive(warp, warp.block.barriers[number], threads);
    if (!waits) return;
    warp.wait_until(warp.active, [meeting, &warp, lanes = warp.active] {
      if (meeting->is_over()) warp.adopt(lanes, ClockPointer(meeting, &meeting->clock));
      return meeting->is_over();
    });
  };
}

Action cluster_arrive(Instruction &in) {
  const bool is_relaxed = in.take_one_of({"release", "relaxed"}) == "relaxed";
  in.take("aligned"), in.gather_whole_warp();
  return [=](Warp &warp) {
    if (warp.cluster_meeting) warp.fault(ILLEGAL_INSTRUCTION, 0, "the warp arrives twice without waiting");
    const uint32_t threads = WARP * warp.block.warps.size() * warp.cluster.blocks.size();
    warp.cluster_meeting = arrive(warp, warp.cluster.barrier, threads, is_relaxed);
  };
}

Action cluster_wait(Instruction &in) {
  in.take("acquire"), in.take("aligned"), in.gather_whole_warp();
  return [](Warp &warp) {
    if (!warp.cluster_meeting) warp.fault(DEADLOCK, 0, "the warp waits without having arrived");
    warp.wait_until(warp.active,
                    [meeting = std::exchange(warp.cluster_meeting, nullptr), &warp, lanes = warp.active] {
                      if (meeting->is_over()) warp.acquire(lanes, meeting->clock);
                      return meeting->is_over();
                    });
  };
}

Action fence(Instruction &in) {
  in.take("mbarrier_init");
  in.take_one_of({"sc", "acq_rel", "release"});
  if (in.take_one_of({"cta", "cluster", "gpu", "gl", "sys"}).empty()) in.refuse("expected a scope");
  return [](Warp &warp) { warp.fence(warp.active); };
}

// Only shared memory has a shadow, so a fence that is missing for global memory is not found.
Action fence_async_proxy(Instruction &in) {
  if (in.take_space() == Space::GLOBAL) return [](Warp &) {};
  return [](Warp &warp) { warp.fence_async_proxy(warp.active); };
}

const Opcodes OPCODES = {
    {"bar.warp.sync", warp_barrier},
    {"bar", block_barrier},
    {"barrier", block_barrier},
    {"barrier.cluster.arrive", cluster_arrive},
    {"barrier.cluster.wait", cluster_wait},
    {"fence", fence},
    {"membar", fence},
    {"fence.proxy.async", fence_async_proxy},
};

}  // namespace
