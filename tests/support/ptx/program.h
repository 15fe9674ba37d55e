// A parsed module, and the table that turns each of its instructions into an action.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "types.h"

struct Warp;
struct Module;

// Constants, special registers and the addresses of variables are registers too, so an action has one kind
// of operand. A warp fills each register when it first uses it.
struct Register {
  int number;
};
using SpecialRegister = uint64_t (*)(const Warp &, int lane);
SpecialRegister find_special_register(const std::string &name);

struct InitialValue {
  uint64_t constant = POISON;
  SpecialRegister special = nullptr;
};

// CLUSTER is `.shared::cluster`. A call's parameters are in LOCAL, and `.const` is GLOBAL.
enum class Space { GENERIC, GLOBAL, SHARED, CLUSTER, LOCAL, PARAMETER };

struct Operand {
  // A LIST is `{a, b}`, `(a, b)` or `a|b`. A NAME is that of a label or a function.
  enum Kind { REGISTER, CONSTANT, VARIABLE, LIST, ADDRESS, NAME } kind;
  Register value = {-1};
  // The width of a register, or the size of a variable.
  int bits = 64;
  bool is_negated = false;
  // The value of a constant, the address of a variable, the offset of an address, or the place of a label.
  int64_t number = 0;
  // Of a variable, or of the one that an address is based on.
  Space space = Space::GENERIC;
  std::string name = "";
  // The items of a list, or the coordinates in `[tensor_map, {x, y}]`.
  std::vector<Operand> parts = {};
};

struct Address {
  Space space;
  Register base;
  int64_t offset;
  uint64_t mask;
};

// Does an instruction for the warp's active lanes.
using Action = std::function<void(Warp &)>;

struct Instruction {
  Module &module;
  int line;
  // `ld.global.u32` has the opcode "ld" and the modifiers "global" and "u32".
  std::string opcode = "";
  std::vector<std::string> modifiers = {};
  std::vector<Operand> operands = {};
  std::optional<Operand> guard = {};
  // Every register that it names.
  std::vector<Register> registers = {};

  Action action = {};
  // If set, the mask of the lanes that have to come to this very instruction before it runs.
  std::optional<Register> members = {};
  // Whether it may name registers that an asynchronous operation holds.
  bool accepts_held_registers = false;

  // A decoder takes the modifiers that it implements. One that is left over fails the load.
  bool take(const char *modifier);
  void require(const char *modifier);
  // The one that is there, or "".
  std::string take_one_of(std::initializer_list<const char *> choices);
  // The first of the types that are left.
  Type take_type();
  Space take_space();
  // `.rn`, `.rna`, `.rz`, `.rm` or `.rp`; with the suffix "i", those that round to an integer.
  std::optional<Rounding> take_rounding(const char *suffix = "");
  // Takes `.sync.aligned`, and makes it an instruction of the whole warp.
  void take_sync_aligned();
  void gather_whole_warp();

  void expect_operands(size_t count) const;
  const Operand &operand(size_t at) const;
  Register value(size_t at) const;
  // A single register counts as a list of one.
  std::vector<Register> list(size_t at) const;
  int64_t constant(size_t at) const;
  Address address(size_t at, Space space) const;
  [[noreturn]] void refuse(const std::string &why) const;
};

// A file of instructions adds its opcodes with `const Opcodes OPCODES = {{"add", decode_add}, ...};`.
// An opcode may include leading modifiers, as in "cp.async.bulk"; the longest one that matches is chosen.
// Integers and floats can have separate decoders: "add:float" is chosen if the last modifier is a float type.
using Decoder = Action (*)(Instruction &);
struct Opcodes {
  Opcodes(std::initializer_list<std::pair<const char *, Decoder>> decoders);
};
void decode(Instruction &instruction);

struct Span {
  uint64_t start, size;
  uint64_t end() const { return start + size; }
};

struct Dimensions {
  uint32_t x = 0, y = 0, z = 0;
  uint64_t count() const { return uint64_t(x) * y * z; }
  Dimensions unravel(uint64_t at) const {
    return {uint32_t(at % x), uint32_t(at / x % y), uint32_t(at / x / y)};
  }
  bool operator!=(Dimensions other) const { return x != other.x || y != other.y || z != other.z; }
};

// As on a GPU, the first kilobyte of shared memory is the driver's. Variables have gaps between them, so
// that an overrun is a stray access.
inline uint64_t first_free_shared(const std::vector<Span> &taken) {
  return taken.empty() ? 1024 : taken.back().end() + 16;
}

struct Function {
  bool is_kernel = false;
  // Of its first instruction; negative if it is only declared.
  int start = -1;
  // In the parameter space for a kernel, and else in local memory.
  std::vector<Span> parameters, results;
  std::vector<Span> shared_variables;
  // Each lane's call, while it is in this function. Nothing that we compile is recursive.
  Register caller = {-1};
  // From `.maxntid`, `.reqntid`, `.reqnctapercluster` and `.maxnreg`; zero where absent.
  Dimensions max_block, required_block, required_cluster;
  uint32_t max_registers = 0;
};

struct Module {
  std::vector<std::string> lines;
  std::vector<Instruction> code;
  std::map<std::string, Function> functions;
  std::vector<InitialValue> registers;
  // The memory of `.global` and `.const` variables.
  std::deque<std::vector<uint8_t>> storage;
  std::vector<Span> variables;
  uint32_t local_bytes = 0, dynamic_shared_alignment = 1;

  // Parses and decodes; throws a Fault.
  explicit Module(const std::string &source);
  Register new_register(InitialValue initial = {});
  Register constant(uint64_t value);
  // Such as "line 7 `ret;`".
  std::string quote(int line) const;

 private:
  std::map<uint64_t, Register> constants;
};
