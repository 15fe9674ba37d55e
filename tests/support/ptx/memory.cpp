#include "memory.h"

#include <algorithm>

namespace {

bool contains(Span span, uint64_t address, uint64_t bytes) {
  return address - span.start < span.size && bytes <= span.end() - address;
}

[[noreturn]] void stray(Warp &warp, int lane, const char *memory, uint64_t address, uint64_t bytes) {
  warp.fault(STRAY_ACCESS, lane, text("%lu bytes at 0x%lx are outside %s", bytes, address, memory));
}

void check_alignment(Warp &warp, int lane, uint64_t address, uint32_t alignment) {
  if (address & (alignment - 1))
    warp.fault(MISALIGNED, lane, text("0x%lx is not a multiple of %u", address, alignment));
}

Place in_shared_memory(Warp &warp, int lane, Space space, uint64_t address, uint64_t bytes) {
  Block *block = &warp.block;
  if (const uint64_t mapped = address >> RANK_SHIFT) {
    if (mapped > warp.cluster.blocks.size() || (space == Space::SHARED && mapped - 1 != block->rank))
      stray(warp, lane, "shared memory", address, bytes);
    block = &warp.cluster.blocks[mapped - 1];
    if (block->has_exited())
      warp.fault(STRAY_ACCESS, lane, text("the block of rank %u has exited", block->rank));
  }
  const uint32_t offset = address & low_bits(RANK_SHIFT);
  for (const Span &span : warp.launch.shared_spans)
    if (contains(span, offset, bytes)) return {&block->shared_memory[offset], block, offset};
  stray(warp, lane, "shared memory", address, bytes);
}

// The first allocation that overlaps these bytes.
const Allocation &allocation_at(Warp &warp, int lane, uint64_t address, uint64_t bytes) {
  const auto &all = warp.launch.allocations;
  const auto ends_before = [=](const Allocation &allocation) { return allocation.end() <= address; };
  const auto found = std::partition_point(all.begin(), all.end(), ends_before);
  if (found == all.end() || found->start >= address + bytes)
    stray(warp, lane, "every allocation", address, bytes);
  if (warp.launch.options.is_dependent && !found->is_constant && !has(warp.has_awaited_previous_kernel, lane))
    warp.fault(EARLY_ACCESS, lane, "global memory is used before `griddepcontrol.wait`");
  return *found;
}

Access access_by(Warp &warp, int lane, bool writes, Atomicity atomicity) {
  return {warp.first_agent, 1u << lane, warp.cluster.now, warp.instruction->line, writes, atomicity};
}

}  // namespace

uint64_t window_of(const Launch &launch, Space space) {
  if (space == Space::SHARED || space == Space::CLUSTER) return SHARED_WINDOW;
  if (space == Space::PARAMETER) return launch.parameters.start;
  return space == Space::LOCAL ? LOCAL_WINDOW : 0;
}

void resolve_generic(Space &space, uint64_t &address) {
  if (space != Space::GENERIC) return;
  if (address - SHARED_WINDOW < WINDOW_BYTES) space = Space::CLUSTER, address -= SHARED_WINDOW;
  else if (address - LOCAL_WINDOW < WINDOW_BYTES) space = Space::LOCAL, address -= LOCAL_WINDOW;
  else space = Space::GLOBAL;
}

Place locate(Warp &warp, int lane, Space space, uint64_t address, uint64_t bytes, uint32_t alignment) {
  resolve_generic(space, address);
  check_alignment(warp, lane, address, alignment);
  if (space == Space::SHARED || space == Space::CLUSTER)
    return in_shared_memory(warp, lane, space, address, bytes);
  if (space == Space::LOCAL) {
    const uint64_t size = warp.launch.module.local_bytes;
    if (!contains({0, size}, address, bytes)) stray(warp, lane, "local memory", address, bytes);
    return {&warp.local_memory[lane * size + address]};
  }
  if (space == Space::PARAMETER) {
    if (!contains({0, warp.launch.parameters.size}, address, bytes))
      stray(warp, lane, "the parameters", address, bytes);
    return {reinterpret_cast<uint8_t *>(warp.launch.parameters.start + address)};
  }
  if (!contains(allocation_at(warp, lane, address, bytes), address, bytes))
    stray(warp, lane, "their allocation, in part", address, bytes);
  return {reinterpret_cast<uint8_t *>(address)};
}

Place locate_shared(Warp &warp, int lane, Space space, uint64_t address, uint64_t bytes, uint32_t alignment) {
  const Place place = locate(warp, lane, space, address, bytes, alignment);
  if (!place.block) stray(warp, lane, "shared memory", address, bytes);
  return place;
}

Span readable_part(Warp &warp, int lane, uint64_t address, uint32_t bytes, uint32_t alignment) {
  check_alignment(warp, lane, address, alignment);
  const Allocation *first = &allocation_at(warp, lane, address, bytes), *last = first;
  // Two views of one array can end and start within one piece.
  while (last != &warp.launch.allocations.back() && last[1].start < address + bytes) last++;
  const uint64_t start = std::max(address, first->start);
  return {start, std::min(address + bytes, last->end()) - start};
}

void record(Warp &warp, const Access &access, const Place &place, uint32_t bytes, bool changes_nothing) {
  const int lane = first_of(access.lanes);
  try {
    place.block->shadow->record(access, warp.clock(lane), place.address, bytes, changes_nothing);
  } catch (const Conflict &conflict) {
    const Access &earlier = conflict.earlier;
    const char *relation = conflict.kind == MISSING_FENCE ? "no `fence.proxy.async` has followed"
                           : earlier.time == NOT_LANDED   ? "nothing has awaited"
                                                          : "nothing orders it after";
    warp.fault(conflict.kind, lane,
               text("a %s of shared memory at 0x%x, though %s the %s of %s", access.writes ? "write" : "read",
                    conflict.address, relation, earlier.writes ? "write" : "read",
                    warp.cluster.describe(earlier).c_str()));
  }
}

void load(Warp &warp, int lane, const Place &place, void *to, uint32_t bytes, Atomicity atomicity) {
  if (place.block) record(warp, access_by(warp, lane, false, atomicity), place, bytes);
  std::memcpy(to, place.data, bytes);
}

void store(Warp &warp, int lane, const Place &place, const void *from, uint32_t bytes, Atomicity atomicity) {
  if (place.block)
    record(warp, access_by(warp, lane, true, atomicity), place, bytes, !std::memcmp(place.data, from, bytes));
  std::memcpy(place.data, from, bytes);
}

void load(Warp &warp, int lane, Space space, uint64_t address, void *to, uint32_t bytes,
          Atomicity atomicity) {
  resolve_generic(space, address);
  if (space != Space::GLOBAL)
    return load(warp, lane, locate(warp, lane, space, address, bytes, bytes), to, bytes, atomicity);
  const Span part = readable_part(warp, lane, address, bytes, bytes);
  if (part.size < bytes) std::memset(to, POISON_BYTE, bytes);
  std::memcpy(static_cast<uint8_t *>(to) + (part.start - address), reinterpret_cast<void *>(part.start),
              part.size);
}
