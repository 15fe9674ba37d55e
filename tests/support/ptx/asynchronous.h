// Operations that go on after their instruction, and the two ways to await them: groups and mbarriers.
// An operation has no effect until it is awaited. Until then, what it writes is poison, and any access that
// conflicts with it is a race.
#pragma once

#include "ordering.h"
#include "program.h"

struct Block;
struct Cluster;
struct Place;

class AsyncOperation {
 public:
  // Started by the running instruction, for one lane or for the whole warp.
  AsyncOperation(Warp &warp, Lanes lanes, Proxy proxy);

  // Shared memory that it uses from now until it lands.
  void reads(const Place &place, uint32_t bytes) { touch(place, bytes, false); }
  void writes(const Place &place, uint32_t bytes) { touch(place, bytes, true); }
  // Moves the data. It is called on landing, and uses plain pointers, as the checks have been made.
  std::function<void()> effect;

  // Its accesses become those of the agents that awaited it.
  void land(uint32_t first_agent, Lanes lanes);

 private:
  struct Touch {
    Block *block;
    uint32_t address, bytes;
  };
  Warp *warp;
  Access access;
  std::vector<Touch> touches;

  void touch(const Place &place, uint32_t bytes, bool writes);
};

// The groups of `cp.async` or `cp.async.bulk`.
class AsyncQueue {
 public:
  void add(AsyncOperation operation) { pending.emplace_back(committed, std::move(operation)); }
  void commit() { committed++; }
  // Lands all committed groups but the `latest`, as awaited by these lanes.
  void await(Warp &warp, Lanes lanes, uint64_t latest);

 private:
  // Each with the number of its group.
  std::vector<std::pair<uint64_t, AsyncOperation>> pending;
  uint64_t committed = 0;
};

class Mbarrier {
 public:
  // What its eight bytes hold, so that a store over it shows.
  static constexpr uint64_t MARK = 0x7ff1'7ff1'7ff1'7ff1;
  static constexpr int64_t MAX_COUNT = (1 << 20) - 1;

  Mbarrier(Cluster &cluster, int64_t count);
  // The one at `address`, for an instruction that uses it. It is a fault if none has been initialised there.
  static std::shared_ptr<Mbarrier> at(Warp &warp, int lane, Space space, uint64_t address);
  // The same, for an operation that writes to `data`. Both must be in one block.
  static std::shared_ptr<Mbarrier> beside(const Place &data, Warp &, int lane, Space, uint64_t address);

  // How many phases have completed.
  uint64_t phase = 0;
  int64_t expected, pending;
  // What has been released into it so far, and up to the end of the last phase.
  Clock released, completed;

  void arrive(Warp &warp, int lane, int64_t count);
  // Positive for `expect_tx`, and negative for `complete_tx`.
  void add_bytes(int64_t bytes);
  // The operation lands, and completes `bytes`, only when a thread waits for a phase that has not ended.
  void defer(AsyncOperation operation, int64_t bytes) { deferred.emplace_back(std::move(operation), bytes); }
  // Whether the phase with this parity is over, after landing no more operations than that takes.
  bool await(int parity);

 private:
  Cluster &cluster;
  const uint32_t agent;
  int64_t pending_bytes = 0;
  std::deque<std::pair<AsyncOperation, int64_t>> deferred;

  void end_phase_if_complete();
};
