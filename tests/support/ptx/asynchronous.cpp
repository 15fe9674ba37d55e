#include "memory.h"

AsyncOperation::AsyncOperation(Warp &warp, Lanes lanes, Proxy proxy)
    : warp(&warp),
      access{warp.first_agent,         lanes, NOT_LANDED, warp.instruction->line, false, false, proxy,
             ++warp.cluster.operations} {
  warp.cluster.in_flight.emplace_hint(warp.cluster.in_flight.end(), access.operation, access);
}

void AsyncOperation::touch(const Place &place, uint32_t bytes, bool writes) {
  access.writes = writes;
  record(*warp, access, place, bytes);
  if (writes) std::memset(place.data, POISON_BYTE, bytes);
  touches.push_back({place.block, place.address, bytes});
}

void AsyncOperation::land(uint32_t first_agent, Lanes lanes) {
  for (const Touch &touch : touches) {
    if (touch.block->has_exited())
      throw Fault{IN_FLIGHT,
                  "a block has exited before the end of the operation of " + warp->cluster.describe(access)};
    touch.block->shadow->land(access.operation, touch.address, touch.bytes, first_agent, lanes,
                              warp->cluster.now);
  }
  if (effect) effect();
  warp->cluster.in_flight.erase(access.operation);
}

void AsyncQueue::await(Warp &warp, Lanes lanes, uint64_t latest) {
  auto next = pending.begin();
  for (; next != pending.end() && next->first + latest < committed; ++next)
    next->second.land(warp.first_agent, lanes);
  pending.erase(pending.begin(), next);
}

Mbarrier::Mbarrier(Cluster &cluster, int64_t count)
    : expected(count), pending(count), cluster(cluster), agent(cluster.agents++) {}

std::shared_ptr<Mbarrier> Mbarrier::at(Warp &warp, int lane, Space space, uint64_t address) {
  const Place place = locate_shared(warp, lane, space, address, 8, 8);
  uint64_t mark;
  load(warp, lane, place, &mark, 8, ATOMIC);
  const auto found = place.block->mbarriers.find(place.address);
  if (mark != MARK || found == place.block->mbarriers.end())
    warp.fault(ILLEGAL_INSTRUCTION, lane, text("there is no initialised mbarrier at 0x%x", place.address));
  return found->second;
}

std::shared_ptr<Mbarrier> Mbarrier::beside(const Place &data, Warp &warp, int lane, Space space,
                                           uint64_t address) {
  if (locate_shared(warp, lane, space, address, 8, 8).block != data.block)
    warp.fault(ILLEGAL_INSTRUCTION, lane, "the mbarrier is not in the block that receives the data");
  return at(warp, lane, space, address);
}

void Mbarrier::arrive(Warp &warp, int lane, int64_t count) {
  if (count < 1 || count > pending)
    warp.fault(ILLEGAL_INSTRUCTION, lane,
               text("%ld arrivals at an mbarrier that awaits %ld", count, pending));
  pending -= count;
  end_phase_if_complete();
}

void Mbarrier::add_bytes(int64_t bytes) {
  pending_bytes += bytes;
  end_phase_if_complete();
}

void Mbarrier::end_phase_if_complete() {
  if (pending || pending_bytes) return;
  phase++;
  pending = expected;
  completed = released;
}

bool Mbarrier::await(int parity) {
  for (; int(phase % 2) == parity && !deferred.empty(); deferred.pop_front()) {
    auto &[operation, bytes] = deferred.front();
    operation.land(agent, 1);
    released.seen.set(agent, cluster.now++);
    add_bytes(-bytes);
  }
  return int(phase % 2) != parity;
}
