// Happens-before between a cluster's agents, and the shadow that finds races in shared memory with it.
// An agent is a thread, or an mbarrier, which stands for the asynchronous operations that complete on it.
#pragma once

#include <memory>
#include <vector>

#include "types.h"

// A cluster's time advances whenever a thread releases.
using Time = uint32_t;
constexpr Time NOT_LANDED = ~0u;

// For each agent, the latest of its times.
struct Times {
  std::vector<Time> of_agent;

  Time operator[](size_t agent) const { return agent < of_agent.size() ? of_agent[agent] : 0; }
  void set(size_t agent, Time time);
  void join(const Times &other);
};

// A vector clock. Threads that have met share one, so a barrier makes one clock and not one for each thread.
struct Clock {
  // The accesses that happen before, and those of them that a `fence.proxy.async` has followed.
  Times seen, fenced;

  void join(const Clock &other) { seen.join(other.seen), fenced.join(other.fenced); }
};
using ClockPointer = std::shared_ptr<const Clock>;

enum class Proxy : uint8_t { GENERIC, ASYNC };

struct Access {
  // By the agents `first_agent + lane`.
  uint32_t first_agent;
  Lanes lanes;
  Time time;
  int line;
  bool writes;
  // Atomic and volatile accesses do not race with each other.
  bool is_atomic = false;
  Proxy proxy = Proxy::GENERIC;
  // The number of its asynchronous operation, or 0.
  uint32_t operation = 0;
  // Which bytes of a word it touches.
  uint8_t bytes = 0;
};

struct Conflict {
  // RACE or MISSING_FENCE.
  const char *kind;
  Access earlier;
  uint32_t address;
};

// For each word of a block's shared memory, the accesses that a later one could still race with.
class Shadow {
 public:
  void reset(size_t bytes);
  // `clock` is that of the thread that makes the access. Throws a Conflict.
  // Two threads may store at one instruction if the second one `changes_nothing`.
  void record(Access access, const Clock &clock, uint32_t address, uint32_t bytes,
              bool changes_nothing = false);
  // From now on, the operation's accesses count as made by these agents at this time.
  void land(uint32_t operation, uint32_t address, uint32_t bytes, uint32_t first_agent, Lanes lanes,
            Time time);

 private:
  struct Word {
    std::vector<Access> writes, reads;
  };
  std::vector<Word> words;
};
