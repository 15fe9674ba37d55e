// The state of a launch: its clusters run one after another, and the warps of a cluster take turns.
#pragma once

#include <array>
#include <typeindex>

#include "asynchronous.h"
#include "ordering.h"
#include "program.h"

struct Block;
struct Cluster;

// `LaunchOptions` in executor.py.
struct LaunchOptions {
  Dimensions grid, block, cluster;
  uint32_t dynamic_shared_bytes;
  uint64_t seed;
  // The instructions that the warps of one cluster may execute.
  uint64_t max_steps;
  // Whether the previous kernel may still be running.
  bool is_dependent;
  bool allows_bank_conflicts;
};

struct Allocation : Span {
  // The parameters and the module's variables, which no earlier kernel is writing.
  bool is_constant;
};

struct Launch {
  const Module &module;
  const Function &kernel;
  LaunchOptions options;
  std::vector<uint8_t> parameter_storage;
  Span parameters;
  // Sorted, and without overlaps.
  std::vector<Allocation> allocations;
  // The static variables, and then the dynamic shared memory.
  std::vector<Span> shared_spans;

  // `values` points at the value of each parameter. Throws a Fault if a GPU would refuse the launch.
  Launch(const Module &, const Function &kernel, const LaunchOptions &, void **values,
         const std::vector<Span> &memory);
  void run();
  // From the seed.
  uint64_t random();
};

using Values = std::array<uint64_t, WARP>;

// The threads that meet at one use of a barrier.
struct Meeting {
  Clock clock;
  uint32_t arrived = 0, expected = 0;
  bool is_over() const { return arrived == expected; }
};

// State that only one file of instructions knows. It is made on first use.
class Extensions {
 public:
  template <class T> T &get() {
    std::shared_ptr<void> &state = states[typeid(T)];
    if (!state) state = std::make_shared<T>();
    return *static_cast<T *>(state.get());
  }

 private:
  std::map<std::type_index, std::shared_ptr<void>> states;
};

struct Warp {
  Block &block;
  Cluster &cluster;
  Launch &launch;
  // Within its block, and the agent of its first lane.
  const uint32_t number, first_agent;

  // The instruction that is running, its place in the module's code, and the lanes that run it.
  const Instruction *instruction = nullptr;
  int pc = 0;
  Lanes active = 0;

  Lanes carries = 0, has_awaited_previous_kernel = 0;
  uint32_t register_count;
  std::vector<uint8_t> local_memory;
  // Each thread has its own groups of copies.
  std::array<AsyncQueue, WARP> copies, bulk_copies;
  // For each register, the cluster's step at which an instruction other than a `wgmma` last named it.
  std::vector<uint64_t> last_named;
  Extensions extensions;
  // Where it has arrived with `barrier.cluster.arrive` and not yet waited.
  std::shared_ptr<Meeting> cluster_meeting;

  Warp(Block &, uint32_t number, Values *register_file);

  Values &operator[](Register r) { return registers[r.number]; }
  uint64_t address(const Address &at, int lane) { return ((*this)[at.base][lane] + at.offset) & at.mask; }
  // The active lanes in which a predicate, or its negation, holds.
  Lanes where(Register predicate, bool is_negated = false);
  // The value that all active lanes must agree on.
  uint32_t uniform(Register r);
  // Fills a register that the instruction does not name, if it is fresh.
  void prepare(Register r);
  // While an operation holds a register, any instruction that names it is a fault, unless
  // `allows_held_registers` says otherwise of the running one.
  std::function<bool(Warp &)> allows_held_registers = [](Warp &) { return false; };
  void hold(Register r) { states[r.number]++; }
  void let_go(Register r) { states[r.number]--; }

  // Control flow, for some of the active lanes. The others go on to the next instruction.
  void jump(Lanes lanes, int target);
  void exit(Lanes lanes);
  // The scheduler asks `is_over` until it says yes, and the lanes then go on to the next instruction.
  void wait_until(Lanes lanes, std::function<bool()> is_over);
  // Lets other warps run, as this one may be polling.
  void yield() { has_yielded = true; }

  // Happens-before. A relaxed release passes on only what came before the lane's last `fence`.
  const Clock &clock(int lane) const { return *clocks[lane]; }
  void release(Lanes lanes, Clock &into, bool is_relaxed = false);
  void acquire(Lanes lanes, const Clock &from);
  // A faster `acquire`, for a clock that these lanes have released into.
  void adopt(Lanes lanes, const ClockPointer &clock);
  void fence(Lanes lanes);
  void fence_async_proxy(Lanes lanes);

  // Ends the launch. The message gets the PTX line, the block and the thread.
  [[noreturn]] void fault(const char *kind, int lane, const std::string &what) const;
  std::string describe(int lane) const;

  // For the scheduler. `run` goes on until it cannot, and returns whether it executed anything.
  bool run();
  bool has_exited() const { return !alive; }
  std::string describe_waits() const;
  // One warp of each block runs as two random parts between its `.sync` instructions, one part after the
  // other. Threads are scheduled independently, so no result may depend on their being in step.
  bool runs_in_parts = false;

 private:
  enum : uint16_t { FRESH, READY };  // and above that, held
  struct Wait {
    Lanes lanes;
    std::function<bool()> is_over;
  };
  Values *registers;
  std::vector<uint16_t> states;
  std::array<ClockPointer, WARP> clocks, clocks_at_fence;
  std::array<int, WARP> pcs;
  std::vector<Wait> waits;
  // `gathering` lanes are at a `.sync` instruction that others have yet to reach, `delayed` ones are the
  // second part, and `diverted` ones are those that the running instruction has sent elsewhere.
  Lanes existing, alive, waiting = 0, gathering = 0, delayed = 0, diverted = 0;
  bool has_yielded = false;

  void enter(int at);
  void end_waits();
  void run_together(Lanes lanes, int at, int rejoin);
  Lanes select_active(Lanes lanes);
  Lanes absent_members();
  Lanes lanes_at(int at, Lanes among) const;
  [[noreturn]] void report_split();
};

struct Block {
  Cluster &cluster;
  // In the grid, and in the cluster.
  Dimensions index;
  uint32_t rank;
  std::deque<Warp> warps = {};
  std::vector<uint8_t> shared_memory = {};
  Shadow *shadow = nullptr;
  std::array<std::shared_ptr<Meeting>, 16> barriers = {};
  // By address.
  std::map<uint32_t, std::shared_ptr<Mbarrier>> mbarriers = {};
  // For each thread of a warp, what `setmaxnreg` has given back.
  uint32_t spare_registers = 0;
  Extensions extensions = {};

  bool has_exited() const;
};

struct Cluster {
  Launch &launch;
  Dimensions index;
  std::deque<Block> blocks;
  std::shared_ptr<Meeting> barrier;
  Time now = 1;
  uint64_t steps = 0;
  uint32_t agents = 0, operations = 0;
  // How each operation that has not landed was started, by its number.
  std::map<uint32_t, Access> in_flight;

  Cluster(Launch &, Dimensions index);
  void run();
  // Who made it, and where.
  std::string describe(const Access &access) const;
};

// The action that sets operand 0 to `f` of the operands after it, in each active lane.
template <class F>
Action lanewise(const Instruction &in, F f) {
  const auto over = [&](auto... sources) -> Action {
    in.expect_operands(1 + sizeof...(sources));
    return [f, sources..., result = in.value(0)](Warp &warp) {
      for (int lane : each(warp.active)) warp[result][lane] = f(warp[sources][lane]...);
    };
  };
  using U = uint64_t;
  if constexpr (std::is_invocable_v<F, U>) return over(in.value(1));
  else if constexpr (std::is_invocable_v<F, U, U>) return over(in.value(1), in.value(2));
  else if constexpr (std::is_invocable_v<F, U, U, U>) return over(in.value(1), in.value(2), in.value(3));
  else return over(in.value(1), in.value(2), in.value(3), in.value(4));
}
