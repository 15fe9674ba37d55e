// Runs a warp. Each lane has a program counter, and the lanes with the lowest one run together.
#include <algorithm>
#include <climits>

#include "machine.h"

Warp::Warp(Block &block, uint32_t number, Values *register_file)
    : block(block),
      cluster(block.cluster),
      launch(cluster.launch),
      number(number),
      first_agent(cluster.agents),
      register_count(launch.kernel.max_registers),
      local_memory(WARP * launch.module.local_bytes, POISON_BYTE),
      last_named(launch.module.registers.size()),
      registers(register_file),
      states(launch.module.registers.size(), FRESH) {
  cluster.agents += WARP;
  alive = existing = low_bits(std::min<uint64_t>(launch.options.block.count() - WARP * number, WARP));
  pcs.fill(launch.kernel.start);
  clocks.fill(std::make_shared<Clock>());
  clocks_at_fence = clocks;
}

Lanes Warp::where(Register predicate, bool is_negated) {
  Lanes lanes = 0;
  for (int lane = 0; lane < WARP; lane++) lanes |= ((*this)[predicate][lane] & 1) << lane;
  return active & (is_negated ? ~lanes : lanes);
}

uint32_t Warp::uniform(Register r) {
  const uint32_t value = (*this)[r][first_of(active)];
  for (int lane : each(active))
    if (uint32_t((*this)[r][lane]) != value)
      fault(SPLIT_WARP, lane, "the warp's threads disagree on an operand");
  return value;
}

void Warp::prepare(Register r) {
  if (states[r.number] != FRESH) return;
  const InitialValue &initial = launch.module.registers[r.number];
  (*this)[r].fill(initial.constant);
  if (initial.special)
    for (int lane = 0; lane < WARP; lane++) (*this)[r][lane] = initial.special(*this, lane);
  states[r.number] = READY;
}

void Warp::jump(Lanes lanes, int target) {
  for (int lane : each(lanes)) pcs[lane] = target;
  diverted |= lanes;
}

void Warp::exit(Lanes lanes) {
  alive &= ~lanes;
  diverted |= lanes;
}

void Warp::wait_until(Lanes lanes, std::function<bool()> is_over) {
  jump(lanes, pc + 1);
  waiting |= lanes;
  waits.push_back({lanes, std::move(is_over)});
}

void Warp::enter(int at) { instruction = &launch.module.code[pc = at]; }

void Warp::end_waits() {
  for (size_t at = 0; at < waits.size();) {
    enter(pcs[first_of(waits[at].lanes)] - 1);
    if (waits[at].is_over()) {
      waiting &= ~waits[at].lanes;
      waits.erase(waits.begin() + at);
    } else {
      at++;
    }
  }
}

Lanes Warp::lanes_at(int at, Lanes among) const {
  Lanes lanes = 0;
  for (int lane : each(among)) lanes |= Lanes(pcs[lane] == at) << lane;
  return lanes;
}

bool Warp::run() {
  const uint64_t steps_before = cluster.steps;
  if (!instruction && runs_in_parts) delayed = launch.random();
  for (has_yielded = false; !has_yielded;) {
    end_waits();
    Lanes ready = alive & ~waiting & ~gathering;
    if (!ready) {
      if (gathering && !waiting) report_split();
      break;
    }
    if (ready & ~delayed) ready &= ~delayed;
    else delayed = 0;
    int lowest = INT_MAX, rejoin = INT_MAX;
    for (int lane : each(ready)) lowest = std::min(lowest, pcs[lane]);
    const Lanes lanes = lanes_at(lowest, ready);
    for (int lane : each(ready & ~lanes)) rejoin = std::min(rejoin, pcs[lane]);
    run_together(lanes, lowest, rejoin);
    // Lanes that poll may be waiting for others of this warp.
    if (has_yielded) delayed = lanes;
  }
  return cluster.steps != steps_before;
}

// Until some of them go elsewhere, or they come to `rejoin`, where other lanes are.
void Warp::run_together(Lanes lanes, int at, int rejoin) {
  for (bool goes_on = true; goes_on && at != rejoin; at++) {
    enter(at);
    if (++cluster.steps > launch.options.max_steps)
      fault(DEADLOCK, first_of(lanes),
            text("still running after %lu instructions", launch.options.max_steps));
    if (select_active(lanes) && instruction->members) {
      select_active(lanes |= lanes_at(at, gathering));
      gathering &= ~lanes;
      if (absent_members()) {
        gathering |= lanes;
        break;
      }
      if (runs_in_parts) delayed = launch.random(), goes_on = false;
    }
    diverted = 0;
    if (active) instruction->action(*this);
    lanes &= ~diverted;
    goes_on &= !diverted && !has_yielded;
  }
  for (int lane : each(lanes)) pcs[lane] = at;
}

Lanes Warp::select_active(Lanes lanes) {
  for (Register r : instruction->registers) {
    if (!instruction->accepts_held_registers) last_named[r.number] = cluster.steps;
    if (states[r.number] == READY) continue;
    if (states[r.number] > READY && !instruction->accepts_held_registers && !allows_held_registers(*this))
      fault(IN_FLIGHT, first_of(lanes), "a register belongs to an operation that has not been awaited");
    prepare(r);
  }
  active = lanes;
  if (instruction->guard) active = where(instruction->guard->value, instruction->guard->is_negated);
  return active;
}

Lanes Warp::absent_members() {
  Lanes members = 0;
  for (int lane : each(active)) {
    const Lanes named = (*this)[*instruction->members][lane];
    if (!has(named, lane)) fault(SPLIT_WARP, lane, "the thread is not in its own member mask");
    members |= named;
  }
  return members & existing & ~active;
}

void Warp::report_split() {
  enter(pcs[first_of(gathering)]);
  select_active(lanes_at(pc, gathering));
  const int absent = first_of(absent_members());
  const std::string whereabouts = !has(alive, absent) ? "has exited"
                                  : pcs[absent] == pc
                                      ? "skips it"
                                      : "is at " + launch.module.quote(launch.module.code[pcs[absent]].line);
  fault(SPLIT_WARP, first_of(active),
        text("it needs thread %u, which %s", WARP * number + absent, whereabouts.c_str()));
}

// Calls `f(lanes, clock)` once for each clock that some of `lanes` share.
template <class F>
static void for_each_clock(const std::array<ClockPointer, WARP> &clocks, Lanes lanes, F f) {
  while (lanes) {
    const ClockPointer clock = clocks[first_of(lanes)];
    Lanes sharing = 0;
    for (int lane : each(lanes)) sharing |= Lanes(clocks[lane] == clock) << lane;
    f(sharing, *clock);
    lanes &= ~sharing;
  }
}

void Warp::release(Lanes lanes, Clock &into, bool is_relaxed) {
  for_each_clock(is_relaxed ? clocks_at_fence : clocks, lanes,
                 [&](Lanes, const Clock &clock) { into.join(clock); });
  if (is_relaxed) return;
  for (int lane : each(lanes)) into.seen.set(first_agent + lane, cluster.now);
  cluster.now++;
}

void Warp::acquire(Lanes lanes, const Clock &from) {
  for_each_clock(clocks, lanes, [&](Lanes sharing, const Clock &clock) {
    const auto joined = std::make_shared<Clock>(clock);
    joined->join(from);
    adopt(sharing, joined);
  });
}

void Warp::adopt(Lanes lanes, const ClockPointer &clock) {
  for (int lane : each(lanes)) clocks[lane] = clock;
}

void Warp::fence(Lanes lanes) {
  for (int lane : each(lanes)) {
    const auto clock = std::make_shared<Clock>();
    release(1u << lane, *clock);
    clocks_at_fence[lane] = clock;
  }
}

// A lane cannot use its neighbour's fence before it has also seen that neighbour's accesses, so the lanes of
// one instruction can share the new clock.
void Warp::fence_async_proxy(Lanes lanes) {
  for_each_clock(clocks, lanes, [&](Lanes sharing, const Clock &clock) {
    const auto fenced = std::make_shared<Clock>(clock);
    fenced->fenced.join(clock.seen);
    for (int lane : each(sharing)) fenced->fenced.set(first_agent + lane, cluster.now);
    adopt(sharing, fenced);
  });
  cluster.now++;
}

std::string Warp::describe(int lane) const {
  return text("thread %u of block (%u, %u, %u)", WARP * number + lane, block.index.x, block.index.y,
              block.index.z);
}

std::string Warp::describe_waits() const {
  std::string all;
  for (const Wait &wait : waits) {
    const int lane = first_of(wait.lanes);
    all +=
        "\n  " + describe(lane) + " waits at " + launch.module.quote(launch.module.code[pcs[lane] - 1].line);
  }
  return has_exited() ? "\n  the warp of " + describe(0) + " has exited" : all;
}

void Warp::fault(const char *kind, int lane, const std::string &what) const {
  throw Fault{kind, what + "\n  in " + describe(lane) + " at " + launch.module.quote(instruction->line)};
}
