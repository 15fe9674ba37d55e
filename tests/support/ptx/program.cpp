#include "program.h"

#include <algorithm>

static std::map<std::string, Decoder> &decoders() {
  static std::map<std::string, Decoder> table;
  return table;
}

Opcodes::Opcodes(std::initializer_list<std::pair<const char *, Decoder>> added) {
  decoders().insert(added.begin(), added.end());
}

void decode(Instruction &in) {
  const Type *type = in.modifiers.empty() ? nullptr : find_type(in.modifiers.back());
  Decoder decoder = nullptr;
  size_t taken = 0;
  std::string name = in.opcode;
  for (size_t count = 0;; name += "." + in.modifiers[count++]) {
    auto found = type && type->is_float() ? decoders().find(name + ":float") : decoders().end();
    if (found == decoders().end()) found = decoders().find(name);
    if (found != decoders().end()) decoder = found->second, taken = count;
    if (count == in.modifiers.size()) break;
  }
  if (!decoder) in.refuse("unknown instruction");
  in.modifiers.erase(in.modifiers.begin(), in.modifiers.begin() + taken);
  in.action = decoder(in);
  if (!in.modifiers.empty()) in.refuse("unknown modifier ." + in.modifiers[0]);
}

bool Instruction::take(const char *modifier) {
  const auto found = std::find(modifiers.begin(), modifiers.end(), modifier);
  if (found == modifiers.end()) return false;
  modifiers.erase(found);
  return true;
}

void Instruction::require(const char *modifier) {
  if (!take(modifier)) refuse(text("expected the modifier .%s", modifier));
}

std::string Instruction::take_one_of(std::initializer_list<const char *> choices) {
  for (const char *choice : choices)
    if (take(choice)) return choice;
  return "";
}

Type Instruction::take_type() {
  for (auto modifier = modifiers.begin(); modifier != modifiers.end(); ++modifier) {
    if (const Type *type = find_type(*modifier)) {
      modifiers.erase(modifier);
      return *type;
    }
  }
  refuse("expected a known type");
}

Space Instruction::take_space() {
  if (take("global") || take("const")) return Space::GLOBAL;
  if (take("shared") || take("shared::cta")) return Space::SHARED;
  if (take("shared::cluster")) return Space::CLUSTER;
  if (take("local") || take("param::func")) return Space::LOCAL;
  if (take("param") || take("param::entry")) return Space::PARAMETER;
  return Space::GENERIC;
}

std::optional<Rounding> Instruction::take_rounding(const char *suffix) {
  static const std::pair<std::string, Rounding> modes[] = {{"rn", Rounding::NEAREST_EVEN},
                                                           {"rna", Rounding::NEAREST_AWAY},
                                                           {"rz", Rounding::TOWARDS_ZERO},
                                                           {"rm", Rounding::DOWN},
                                                           {"rp", Rounding::UP}};
  for (const auto &[name, mode] : modes)
    if (take((name + suffix).c_str())) return mode;
  return {};
}

void Instruction::take_sync_aligned() {
  require("sync");
  require("aligned");
  gather_whole_warp();
}

void Instruction::gather_whole_warp() {
  members = module.constant(ALL_LANES);
  registers.push_back(*members);
}

void Instruction::expect_operands(size_t count) const {
  if (operands.size() != count) refuse(text("expected %zu operands", count));
}

const Operand &Instruction::operand(size_t at) const {
  if (at >= operands.size()) refuse("too few operands");
  return operands[at];
}

static Register register_of(const Instruction &in, const Operand &operand) {
  if (operand.kind == Operand::LIST && operand.parts.size() == 1) return register_of(in, operand.parts[0]);
  if (operand.kind == Operand::NAME) in.refuse("unknown name " + operand.name);
  if (operand.kind == Operand::LIST || operand.kind == Operand::ADDRESS || operand.is_negated)
    in.refuse("expected a register or a constant");
  return operand.value;
}

Register Instruction::value(size_t at) const { return register_of(*this, operand(at)); }

std::vector<Register> Instruction::list(size_t at) const {
  if (operand(at).kind != Operand::LIST) return {value(at)};
  std::vector<Register> items;
  for (const Operand &part : operand(at).parts) items.push_back(register_of(*this, part));
  return items;
}

int64_t Instruction::constant(size_t at) const {
  if (operand(at).kind != Operand::CONSTANT) refuse("expected a constant");
  return operand(at).number;
}

Address Instruction::address(size_t at, Space space) const {
  const Operand &given = operand(at);
  if (given.kind != Operand::ADDRESS) refuse("expected an address");
  const bool is_of_call = space == Space::PARAMETER && given.space == Space::LOCAL;
  if (is_of_call || space == Space::GENERIC) space = given.space;
  return {space, given.value, given.number, low_bits(given.bits)};
}

void Instruction::refuse(const std::string &why) const {
  throw Fault{UNSUPPORTED, why + ", at " + module.quote(line)};
}

Register Module::new_register(InitialValue initial) {
  registers.push_back(initial);
  return {int(registers.size()) - 1};
}

Register Module::constant(uint64_t value) {
  const auto [entry, is_new] = constants.try_emplace(value);
  if (is_new) entry->second = new_register({value});
  return entry->second;
}

std::string Module::quote(int line) const {
  std::string squeezed;
  for (const char c : lines[line - 1]) {
    if (!isspace(c)) squeezed += c;
    else if (!squeezed.empty() && squeezed.back() != ' ') squeezed += ' ';
  }
  return text("line %d `%.160s`", line, squeezed.c_str());
}
