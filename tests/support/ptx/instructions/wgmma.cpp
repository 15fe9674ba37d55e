// `wgmma`: the asynchronous matmul of a warpgroup, which is four warps with 16 rows each.
// A warp computes its rows as it issues the instruction. Nothing can tell, since until the wait any other use
// of the registers, and any write to the operands, is a fault.
#include <algorithm>
#include <utility>

#include "fragments.h"
#include "memory.h"
#include "swizzle.h"

namespace {

constexpr int GROUP_WARPS = 4, WARP_ROWS = 16, K_BYTES = 32, MAX_N = 256;

// An operand in shared memory. Its unit is a core matrix of 8 lines, which are each one swizzle span long.
struct Descriptor {
  uint32_t start, leading_offset, stride_offset, span;

  Descriptor(Warp &warp, Register r) {
    const uint64_t bits = warp[r][0];
    for (int lane : each(warp.active))
      if (warp[r][lane] != bits) warp.fault(SPLIT_WARP, lane, "the warp's threads disagree on a descriptor");
    if (bits >> 49 & 7) warp.fault(UNSUPPORTED, 0, "a descriptor has a base offset");
    const auto field = [=](int at) { return uint32_t(bits >> at & 0x3fff) * CHUNK_BYTES; };
    start = field(0), leading_offset = field(16), stride_offset = field(32);
    span = bits >> 62 ? 256 >> (bits >> 62) : CHUNK_BYTES;
  }

  // A line is a row of A or a column of B.
  uint32_t k_major(uint32_t line, uint32_t byte) const {
    return swizzled(
        start + line / 8 * stride_offset + line % 8 * span + byte / span * leading_offset + byte % span,
        span);
  }

  // A line runs along M or N. Without a swizzle the two offsets trade places.
  uint32_t mn_major(uint32_t k, uint32_t byte) const {
    const bool is_plain = span == CHUNK_BYTES;
    const uint32_t along = is_plain ? stride_offset : leading_offset,
                   across = is_plain ? leading_offset : stride_offset;
    return swizzled(start + k / 8 * across + k % 8 * span + byte / span * along + byte % span, span);
  }
};

// Indexed by the row of A or the column of B, and then by K.
using Matrix = double[][K_BYTES];

struct MatrixOperand {
  Type type;
  // Its fragment, or the one register with its descriptor.
  std::vector<Register> registers;
  bool is_mn_major = false;

  bool is_in_registers() const { return registers.size() > 1; }
  int k_size() const { return K_BYTES / type.bytes(); }

  void read_fragment(Warp &warp, Matrix into) const {
    const Fragment fragment = {type, registers};
    const int packed = fragment.per_register();
    for (int lane = 0; lane < WARP; lane++)
      for (int r = 0; r < 4; r++)
        for (int e = 0; e < packed; e++)
          into[lane / 4 + r % 2 * 8][(r / 2 * 4 + lane % 4) * packed + e] = fragment.get(warp, lane, r, e);
  }

  void read_shared(Warp &warp, AsyncOperation &reading, int first, int count, Matrix into) const {
    const Descriptor descriptor(warp, registers[0]);
    const int size = type.bytes(), per_chunk = CHUNK_BYTES / size;
    for (int line = 0; line < count; line += is_mn_major ? per_chunk : 1) {
      for (int k = 0; k < k_size(); k += is_mn_major ? 1 : per_chunk) {
        const uint32_t address = is_mn_major ? descriptor.mn_major(k, (first + line) * size)
                                             : descriptor.k_major(first + line, k * size);
        const Place place = locate_shared(warp, 0, Space::SHARED, address, CHUNK_BYTES, CHUNK_BYTES);
        reading.reads(place, CHUNK_BYTES);
        for (int e = 0; e < per_chunk; e++) {
          uint64_t bits = 0;
          std::memcpy(&bits, place.data + e * size, size);
          (is_mn_major ? into[line + e][k] : into[line][k + e]) = element_of(type, bits);
        }
      }
    }
  }
};

// One warp's part of one `wgmma`.
struct Part {
  int pc;
  std::array<uint64_t, 2> descriptors;
  AsyncOperation reading;
};

// The operation is the warpgroup's: once any of its warps has waited, the operands are free.
struct Warpgroup {
  struct Group {
    std::array<std::vector<Part>, GROUP_WARPS> parts;
    int commits = 0;
    Time landed = 0;
  };
  std::deque<Group> groups;
  // It stands for the operations in happens-before.
  std::optional<uint32_t> agent;

  Group &group(size_t number) {
    groups.resize(std::max(groups.size(), number + 1));
    return groups[number];
  }

  static Warpgroup &of(Warp &warp) {
    if (warp.number / GROUP_WARPS >= warp.launch.options.block.count() / (GROUP_WARPS * WARP))
      warp.fault(ILLEGAL_INSTRUCTION, 0, "the warp is not one of a whole warpgroup");
    return warp.block.extensions.get<std::map<uint32_t, Warpgroup>>()[warp.number / GROUP_WARPS];
  }

  // Returns when the group's accesses count as made.
  Time land(Warp &warp, Group &group) {
    if (group.landed) return group.landed;
    const auto alike = [](const Part &a, const Part &b) {
      return a.pc == b.pc && a.descriptors == b.descriptors;
    };
    const std::vector<Part> &first = group.parts[0];
    for (const std::vector<Part> &parts : group.parts)
      if (!std::equal(parts.begin(), parts.end(), first.begin(), first.end(), alike))
        warp.fault(SPLIT_WARP, 0, "the warps of the warpgroup have issued different matmuls");
    if (!agent) agent = warp.cluster.agents++;
    for (std::vector<Part> &parts : group.parts)
      for (Part &part : std::exchange(parts, {})) part.reading.land(*agent, 1);
    return group.landed = warp.cluster.now++;
  }
};

// What one warp has issued, and the registers that this holds.
struct Pipeline {
  struct Use {
    size_t group;
    uint64_t step;
    // The N of the matmul that accumulates in the register, or 0 if it is part of A.
    int columns;
    // Whether a `mov` has made it another name for an accumulator.
    bool is_copy = false;
  };
  std::map<int, Use> held;
  size_t committed = 0, awaited = 0;
  uint64_t fence_step = 0;

  static Pipeline &of(Warp &warp) { return warp.extensions.get<Pipeline>(); }

  void use(Warp &warp, Register r, int columns) {
    if (warp.last_named[r.number] > fence_step && !held.count(r.number))
      warp.fault(MISSING_FENCE, 0,
                 "another instruction has used one of its registers since the last `wgmma.fence`");
    const auto [entry, is_new] = held.try_emplace(r.number);
    Use &use = entry->second;
    if (is_new)
      warp.hold(r);
    else if (!use.columns != !columns)
      warp.fault(IN_FLIGHT, 0, "a register is both an accumulator and part of A, with no wait in between");
    else if (use.columns != columns && use.step > fence_step)
      warp.fault(MISSING_FENCE, 0,
                 "matmuls of two shapes share an accumulator, with no `wgmma.fence` in between");
    use = {committed, warp.cluster.steps, columns};
  }

  // Compilers move accumulators between PTX's virtual registers while a matmul is in flight, and the
  // assembler makes those one register. So a `mov` passes the hold on.
  static bool follow_move(Warp &warp) {
    const Instruction &in = *warp.instruction;
    if (in.opcode != "mov") return false;
    std::map<int, Use> &held = of(warp).held;
    std::optional<Use> source;
    for (Register r : in.list(1))
      if (const auto found = held.find(r.number); found != held.end() && found->second.columns)
        if (!source || found->second.group > source->group) source = found->second;
    for (Register r : in.list(0)) {
      const auto found = held.find(r.number);
      const bool was_held = found != held.end(), is_copy = !was_held || found->second.is_copy;
      if (source) {
        if (!was_held) warp.prepare(r), warp.hold(r);
        (held[r.number] = *source).is_copy = is_copy;
      } else if (was_held) {
        if (!is_copy) return false;
        warp.let_go(r), held.erase(found);
      }
    }
    return true;
  }

  void let_go_of_awaited(Warp &warp) {
    for (auto entry = held.begin(); entry != held.end();) {
      const bool is_over = entry->second.group < awaited;
      if (is_over) warp.let_go({entry->first});
      entry = is_over ? held.erase(entry) : std::next(entry);
    }
  }
};

struct Matmul {
  Fragment d;
  MatrixOperand a, b;
  int columns;
  Register accumulates;
  bool saturates;
  double sign = 1;

  explicit Matmul(Instruction &in)
      : d{in.take_type(), in.list(0)},
        a{in.take_type(), in.list(1)},
        b{in.take_type(), {in.value(2)}},
        columns(2 * d.count()),
        accumulates(in.value(3)),
        saturates(!d.type.is_float() && in.take("satfinite")) {
    in.take_sync_aligned(), in.accepts_held_registers = true;
    const bool is_integer = !d.type.is_float();
    if (!has_valid_types()) in.refuse("there is no such combination of types");
    if (columns > MAX_N || columns % (is_integer && columns > 32 ? 16 : 8) ||
        (a.is_in_registers() && a.registers.size() != 4))
      in.refuse("the fragments do not fit the shape");
    in.require(text("m64n%dk%d", columns, a.k_size()).c_str());
    size_t next = 4;
    const auto is = [&](int64_t yes, int64_t no) {
      const int64_t given = in.constant(next++);
      if (given != yes && given != no) in.refuse(text("expected %ld or %ld", yes, no));
      return given == yes;
    };
    for (int operand = 0; operand < 2 && !is_integer; operand++) sign *= is(-1, 1) ? -1 : 1;
    // Only 16-bit operands can be transposed.
    if (a.type.bits == 16) a.is_mn_major = !a.is_in_registers() && is(1, 0), b.is_mn_major = is(1, 0);
    in.expect_operands(next);
  }

  bool has_valid_types() const {
    if (!d.type.is_float())
      return d.type.is_signed() && d.type.bits == 32 && !a.type.is_float() && !b.type.is_float() &&
             a.type.bits == 8 && b.type.bits == 8;
    if (!a.type.format || !b.type.format || a.type.format == &F32) return false;
    const bool are_float8 = a.type.bits == 8 && b.type.bits == 8;
    if (!are_float8 && a.type.format != b.type.format) return false;
    return d.type.format == &F32 || (d.type.format == &F16 && (are_float8 || a.type.format == &F16));
  }

  void operator()(Warp &warp) const {
    Pipeline &pipeline = Pipeline::of(warp);
    if (!pipeline.fence_step) warp.fault(MISSING_FENCE, 0, "no `wgmma.fence` has come before it");
    for (Register r : d.registers) pipeline.use(warp, r, columns);

    const int member = warp.number % GROUP_WARPS;
    Part part = {warp.pc, {0, warp[b.registers[0]][0]}, AsyncOperation(warp, ALL_LANES, Proxy::ASYNC)};
    double left[WARP_ROWS][K_BYTES], right[MAX_N][K_BYTES];
    if (a.is_in_registers()) {
      for (Register r : a.registers) pipeline.use(warp, r, 0);
      a.read_fragment(warp, left);
    } else {
      part.descriptors[0] = warp[a.registers[0]][0];
      a.read_shared(warp, part.reading, WARP_ROWS * member, WARP_ROWS, left);
    }
    b.read_shared(warp, part.reading, 0, columns, right);
    Warpgroup::of(warp).group(pipeline.committed).parts[member].push_back(std::move(part));
    accumulate(warp, left, right);
  }

  // Each 8 columns are laid out as the result of an `mma`.
  void accumulate(Warp &warp, const Matrix left, const Matrix right) const {
    const bool keeps_old = warp.uniform(accumulates) & 1;
    const int packed = d.per_register(), k_size = a.k_size();
    for (int lane = 0; lane < WARP; lane++) {
      for (size_t r = 0; r < d.registers.size(); r++) {
        uint64_t word = 0;
        for (int within = 0; within < packed; within++) {
          const int e = r * packed + within;
          const double *row = left[lane / 4 + e / 2 % 2 * 8],
                       *column = right[e / 4 * 8 + lane % 4 * 2 + e % 2];
          double sum = 0;
          for (int k = 0; k < k_size; k++) sum += row[k] * column[k];
          sum = sign * sum + (keeps_old ? d.get(warp, lane, r, within) : 0);
          word |= encode_sum(d.type, a.type, sum, saturates) << within * d.type.bits;
        }
        warp[d.registers[r]][lane] = word;
      }
    }
  }
};

Action multiply(Instruction &in) { return Matmul(in); }

Action fence(Instruction &in) {
  in.take_sync_aligned();
  return [](Warp &warp) {
    Pipeline::of(warp).fence_step = warp.cluster.steps;
    warp.allows_held_registers = Pipeline::follow_move;
  };
}

Action commit(Instruction &in) {
  in.take_sync_aligned();
  return [](Warp &warp) { Warpgroup::of(warp).group(Pipeline::of(warp).committed++).commits++; };
}

Action await_groups(Instruction &in) {
  in.take_sync_aligned();
  return [latest = size_t(in.constant(0))](Warp &warp) {
    warp.wait_until(ALL_LANES,
                    [latest, &warp, &pipeline = Pipeline::of(warp), &warpgroup = Warpgroup::of(warp)] {
                      for (; pipeline.awaited + latest < pipeline.committed; pipeline.awaited++) {
                        Warpgroup::Group &group = warpgroup.group(pipeline.awaited);
                        if (group.commits < GROUP_WARPS) return false;
                        const Time landed = warpgroup.land(warp, group);
                        Clock clock;
                        clock.seen.set(*warpgroup.agent, landed);
                        warp.acquire(ALL_LANES, clock);
                      }
                      pipeline.let_go_of_awaited(warp);
                      return true;
                    });
  };
}

const Opcodes OPCODES = {
    {"wgmma.mma_async", multiply},
    {"wgmma.fence", fence},
    {"wgmma.commit_group", commit},
    {"wgmma.wait_group", await_groups},
};

}  // namespace
