// `cp.async.bulk` and `cp.reduce.async.bulk`: the copy engine's transfers, of plain bytes or of a tensor's
// box. One into shared memory completes on an mbarrier, and one into global memory in a group of its thread.
#include <algorithm>

#include "memory.h"
#include "swizzle.h"
#include "tensor_map.h"
#include "updates.h"

namespace {

constexpr uint32_t BOX_ALIGNMENT = 128;
// A NaN in each float type, when it is repeated.
constexpr uint16_t NAN_FILL = 0x7ff7;

// A chunk of shared memory, and its counterpart at the other end of the copy.
struct Chunk {
  Place near;
  // Only `bytes` of it exist, which is fewer than a chunk at the edge of a tensor.
  Place far;
  uint32_t bytes;
};

struct Transfer {
  std::vector<Chunk> chunks;
  uint16_t fill = 0;
  // Of a tensor's elements.
  const Type *type = nullptr;

  int64_t bytes() const { return chunks.size() * CHUNK_BYTES; }
};

TensorMap read_map(Warp &warp, int lane, const Address &at) {
  Space space = at.space;
  uint64_t address = warp.address(at, lane);
  resolve_generic(space, address);
  if (space != Space::GLOBAL && space != Space::PARAMETER)
    warp.fault(STRAY_ACCESS, lane,
               "a tensor map must be in global memory, or be a `__grid_constant__` parameter");
  TensorMap map;
  std::memcpy(&map, locate(warp, lane, space, address, TensorMap::BYTES, TensorMap::ALIGNMENT).data,
              sizeof map);
  if (map.mark != TensorMap::MARK)
    warp.fault(ILLEGAL_INSTRUCTION, lane, text("there is no tensor map at 0x%lx", address));
  return map;
}

// The two ends of a copy. `near` is the destination of a load, and the source of a store to global memory.
struct Ends {
  bool is_store;
  Address near, far;
  std::vector<Register> coordinates;
  Register size = {-1};
  // Of the first operand after these.
  size_t next_operand = 2;

  explicit Ends(Instruction &in) {
    const bool is_tensor = in.take("tensor");
    const auto first_space =
        std::find_if(in.modifiers.begin(), in.modifiers.end(), [](const std::string &modifier) {
          return modifier == "global" || modifier.rfind("shared::", 0) == 0;
        });
    is_store = first_space != in.modifiers.end() && *first_space == "global";
    const bool has_global = in.take("global");
    const Space near_space = !is_store && in.take("shared::cluster") ? Space::CLUSTER : Space::SHARED;
    if (near_space == Space::SHARED || !has_global) in.require("shared::cta");
    if (!has_global && (is_tensor || near_space != Space::CLUSTER))
      in.refuse("there is no copy between these spaces");
    near = in.address(is_store, near_space);
    far = in.address(!is_store, is_tensor ? Space::GENERIC : has_global ? Space::GLOBAL : Space::SHARED);
    for (const Operand &coordinate : in.operand(!is_store).parts) coordinates.push_back(coordinate.value);
    if (is_tensor)
      in.take("tile"), in.require(text("%zud", coordinates.size()).c_str());
    else
      size = in.value(next_operand++);
  }

  // `start` takes the place of `near`, which a multicast has in several blocks.
  Transfer transfer(Warp &warp, int lane, Space space, uint64_t start) const {
    return coordinates.empty() ? of_bytes(warp, lane, space, start) : of_box(warp, lane, space, start);
  }

  Transfer of_bytes(Warp &warp, int lane, Space space, uint64_t start) const {
    const uint32_t bytes = warp[size][lane];
    if (bytes % CHUNK_BYTES) warp.fault(MISALIGNED, lane, text("%u bytes are not a multiple of 16", bytes));
    Transfer transfer;
    for (uint32_t at = 0; at < bytes; at += CHUNK_BYTES)
      transfer.chunks.push_back(
          {locate_shared(warp, lane, space, start + at, CHUNK_BYTES, CHUNK_BYTES),
           locate(warp, lane, far.space, warp.address(far, lane) + at, CHUNK_BYTES, CHUNK_BYTES),
           CHUNK_BYTES});
    return transfer;
  }

  Transfer of_box(Warp &warp, int lane, Space space, uint64_t start) const {
    const TensorMap map = read_map(warp, lane, far);
    if (map.rank != coordinates.size())
      warp.fault(ILLEGAL_INSTRUCTION, lane, text("the tensor map has the rank %d", map.rank));
    const int64_t element_bytes = map.type().bytes(), per_chunk = CHUNK_BYTES / element_bytes;
    int64_t corner[TensorMap::MAX_RANK], elements = 1;
    for (int axis = 0; axis < map.rank; axis++) {
      corner[axis] = int32_t(warp[coordinates[axis]][lane]), elements *= map.counts[axis];
      if (is_store && corner[axis] < 0)
        warp.fault(ILLEGAL_INSTRUCTION, lane, "the box of a store starts before the tensor");
    }
    if (corner[0] % per_chunk)
      warp.fault(MISALIGNED, lane, "the box does not start at a multiple of 16 bytes");
    locate_shared(warp, lane, space, start, CHUNK_BYTES, BOX_ALIGNMENT);

    Transfer transfer = {{}, uint16_t(map.fills_with_nan ? NAN_FILL : 0), &map.type()};
    for (int64_t element = 0; element < elements; element += per_chunk) {
      uint64_t address = map.address;
      int64_t rest = element, present = per_chunk;
      for (int axis = 0; axis < map.rank; rest /= map.counts[axis++]) {
        const int64_t index = corner[axis] + rest % map.counts[axis] * map.steps[axis];
        const int64_t remaining = int64_t(map.sizes[axis]) - index;
        present = index < 0 || remaining <= 0 ? 0 : axis ? present : std::min(present, remaining);
        address += index * map.strides[axis];
      }
      const uint32_t bytes = present * element_bytes,
                     place = swizzled(start + element * element_bytes, map.swizzle_span);
      transfer.chunks.push_back(
          {locate_shared(warp, lane, space, place, CHUNK_BYTES, CHUNK_BYTES),
           bytes ? locate(warp, lane, Space::GLOBAL, address, bytes, CHUNK_BYTES) : Place{}, bytes});
    }
    return transfer;
  }
};

void start_load(Warp &warp, int lane, const Transfer &transfer, Mbarrier &barrier) {
  AsyncOperation copy(warp, 1u << lane, Proxy::ASYNC);
  for (const Chunk &chunk : transfer.chunks) {
    if (chunk.far.block) copy.reads(chunk.far, CHUNK_BYTES);
    copy.writes(chunk.near, CHUNK_BYTES);
  }
  copy.effect = [transfer] {
    for (const Chunk &chunk : transfer.chunks) {
      for (uint32_t at = 0; at < CHUNK_BYTES; at += sizeof transfer.fill)
        std::memcpy(chunk.near.data + at, &transfer.fill, sizeof transfer.fill);
      std::copy_n(chunk.far.data, chunk.bytes, chunk.near.data);
    }
  };
  barrier.defer(std::move(copy), transfer.bytes());
}

// A multicast goes to the same offsets, of the data and of the mbarrier, in each block of its mask.
Action decode_load(Instruction &in, const Ends &ends, size_t &operands) {
  in.require("mbarrier::complete_tx::bytes");
  const Address barrier = in.address(operands++, ends.near.space);
  std::optional<Register> mask;
  if (ends.near.space == Space::CLUSTER && in.take("multicast::cluster")) mask = in.value(operands++);
  return [=](Warp &warp) {
    for (int lane : each(warp.active)) {
      const auto start = [&](uint64_t to, uint64_t signal) {
        const Space space = ends.near.space;
        const Place data = locate_shared(warp, lane, space, to, 1, 1);
        const auto mbarrier = Mbarrier::beside(data, warp, lane, space, signal);
        start_load(warp, lane, ends.transfer(warp, lane, space, to), *mbarrier);
      };
      const uint64_t to = warp.address(ends.near, lane), signal = warp.address(barrier, lane);
      if (!mask) start(to, signal);
      for (int rank : each(mask ? uint16_t(warp[*mask][lane]) : 0)) {
        const auto in_block = [=](uint64_t at) {
          return (at & low_bits(RANK_SHIFT)) | uint64_t(rank + 1) << RANK_SHIFT;
        };
        start(in_block(to), in_block(signal));
      }
    }
  };
}

// Stores that have read their source. They reach global memory when they are fully awaited, or the cluster
// ends.
struct UnwrittenStores {
  struct Thread {
    uint64_t committed = 0;
    // Each with the number of its group.
    std::deque<std::pair<uint64_t, std::function<void()>>> writes;

    void finish(uint64_t latest) {
      for (; !writes.empty() && writes.front().first + latest < committed; writes.pop_front())
        writes.front().second();
    }
  };
  std::array<Thread, WARP> threads;

  ~UnwrittenStores() {
    for (Thread &thread : threads) thread.finish(0);
  }
  static Thread &of(Warp &warp, int lane) { return warp.extensions.get<UnwrittenStores>().threads[lane]; }
};

// Combines `bytes` from shared memory with those in global memory.
using Writer = std::function<void(uint8_t *to, const uint8_t *from, uint32_t bytes)>;

Writer reducing_writer(const Instruction &in, const std::string &operation, Type type) {
  Instruction atomic = {in.module, in.line, "red", {operation, "noftz"}};
  return [type, update = take_update(atomic, type)](uint8_t *to, const uint8_t *from, uint32_t bytes) {
    for (uint32_t at = 0; at < bytes; at += type.bytes()) {
      uint64_t old = 0, given = 0;
      std::memcpy(&old, to + at, type.bytes()), std::memcpy(&given, from + at, type.bytes());
      const uint64_t updated = update(type.extend(old), type.extend(given), 0, true);
      std::memcpy(to + at, &updated, type.bytes());
    }
  };
}

Action decode_store(Instruction &in, const Ends &ends, bool reduces) {
  in.require("bulk_group");
  const std::string operation = reduces ? in.take_one_of({"add", "min", "max", "and", "or", "xor"}) : "";
  if (reduces && operation.empty()) in.refuse("expected a known reduction");
  std::optional<Type> type;
  if (reduces && ends.coordinates.empty()) in.take("noftz"), type = in.take_type();
  return [=](Warp &warp) {
    for (int lane : each(warp.active)) {
      const Transfer transfer = ends.transfer(warp, lane, Space::SHARED, warp.address(ends.near, lane));
      Writer write = [](uint8_t *to, const uint8_t *from, uint32_t bytes) { std::copy_n(from, bytes, to); };
      if (reduces) write = reducing_writer(*warp.instruction, operation, type ? *type : *transfer.type);
      AsyncOperation copy(warp, 1u << lane, Proxy::ASYNC);
      // Any change to the source before the wait is a race, so it can be read now.
      std::vector<uint8_t> data;
      for (const Chunk &chunk : transfer.chunks) {
        if (chunk.bytes) copy.reads(chunk.near, chunk.bytes);
        data.insert(data.end(), chunk.near.data, chunk.near.data + CHUNK_BYTES);
      }
      auto &thread = UnwrittenStores::of(warp, lane);
      copy.effect = [=, &thread, group = thread.committed] {
        thread.writes.emplace_back(group, [=] {
          for (size_t at = 0; at < transfer.chunks.size(); at++)
            write(transfer.chunks[at].far.data, &data[at * CHUNK_BYTES], transfer.chunks[at].bytes);
        });
      };
      warp.bulk_copies[lane].add(std::move(copy));
    }
  };
}

template <bool REDUCES>
Action copy(Instruction &in) {
  const Ends ends(in);
  if (REDUCES && !ends.is_store) in.refuse("only reductions into global memory are modelled");
  size_t operands = ends.next_operand;
  const Action action = ends.is_store ? decode_store(in, ends, REDUCES) : decode_load(in, ends, operands);
  in.expect_operands(operands + in.take("L2::cache_hint"));
  return action;
}

Action commit(Instruction &) {
  return [](Warp &warp) {
    for (int lane : each(warp.active))
      warp.bulk_copies[lane].commit(), UnwrittenStores::of(warp, lane).committed++;
  };
}

Action await_groups(Instruction &in) {
  return [only_reads = in.take("read"), latest = in.constant(0)](Warp &warp) {
    for (int lane : each(warp.active)) {
      warp.bulk_copies[lane].await(warp, 1u << lane, latest);
      if (!only_reads) UnwrittenStores::of(warp, lane).finish(latest);
    }
  };
}

Action prefetch_map(Instruction &in) {
  const Space space = in.take_space();
  in.require("tensormap");
  return [at = in.address(0, space)](Warp &warp) {
    for (int lane : each(warp.active)) read_map(warp, lane, at);
  };
}

const Opcodes OPCODES = {
    {"cp.async.bulk", copy<false>},
    {"cp.reduce.async.bulk", copy<true>},
    {"cp.async.bulk.commit_group", commit},
    {"cp.async.bulk.wait_group", await_groups},
    {"prefetch", prefetch_map},
};

}  // namespace
