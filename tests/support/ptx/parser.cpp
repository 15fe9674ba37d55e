// Reads a module: it lays out the variables, numbers the registers and resolves the labels.
#include <unordered_map>

#include "tokens.h"

namespace {

struct Declaration {
  std::string name;
  uint64_t element_bytes = 0, count = 1, alignment = 1;
  uint64_t bytes() const { return element_bytes * count; }
};

struct Scope {
  std::unordered_map<std::string, Operand> names;
  // The width of the registers that `.reg .b32 %r<9>` declares, by their prefix.
  std::map<std::string, int> register_families;
  std::map<std::string, int> labels;
  size_t first_instruction = 0;
};

class Parser {
 public:
  Parser(const std::string &source, Module &module) : tokens(source, module), module(module), scopes(1) {}

  void parse_module() {
    while (!tokens.peek().empty()) {
      if (skip_annotation() || tokens.take(".visible") || tokens.take(".weak")) continue;
      const bool is_external = tokens.take(".extern");
      if (tokens.take(".entry")) parse_function(true);
      else if (tokens.take(".func")) parse_function(false);
      else if (tokens.take(".global") || tokens.take(".const")) parse_global_variable();
      else if (tokens.take(".shared")) parse_shared_variable(is_external, shared_by_all);
      else tokens.refuse("unknown directive");
    }
  }

 private:
  Tokens tokens;
  Module &module;
  std::vector<Scope> scopes;
  std::vector<Span> shared_by_all;
  Function *function = nullptr;
  std::string function_name;

  bool skip_annotation() {
    for (const char *directive : {".version", ".target", ".address_size", ".file", ".loc"})
      if (tokens.peek() == directive) return tokens.skip_line(), true;
    const char *end = tokens.take(".pragma") ? ";" : tokens.take(".section") ? "}" : nullptr;
    while (end && tokens.next() != end) {
    }
    return end;
  }

  Declaration parse_declaration() {
    Declaration declared;
    bool is_pointer = false;
    while (!tokens.peek().empty() && tokens.peek()[0] == '.') {
      const std::string word = tokens.next().substr(1);
      if (word == "align") {
        const uint64_t alignment = tokens.number();
        if (!is_pointer) declared.alignment = alignment;
      } else if (const Type *type = find_type(word)) {
        declared.element_bytes = type->bytes();
      } else if (!(is_pointer |= word == "ptr")) {
        tokens.refuse("unknown attribute ." + word);
      }
    }
    declared.name = tokens.next();
    declared.alignment = std::max(declared.alignment, declared.element_bytes);
    for (; tokens.take("["); tokens.expect("]")) declared.count *= tokens.peek() == "]" ? 0 : tokens.number();
    return declared;
  }

  Span define(const Declaration &declared, Space space, uint64_t first_free) {
    const uint64_t start = round_up(first_free, declared.alignment);
    scopes.back().names[declared.name] = {
        Operand::VARIABLE, module.constant(start), int(8 * declared.bytes()), false, int64_t(start), space};
    return {start, declared.bytes()};
  }

  Span define_local(const Declaration &declared) {
    const Span span = define(declared, Space::LOCAL, module.local_bytes);
    module.local_bytes = span.end();
    return span;
  }

  void parse_global_variable() {
    const Declaration declared = parse_declaration();
    const auto &storage = module.storage.emplace_back(declared.bytes() + declared.alignment);
    const Span span = define(declared, Space::GLOBAL, uint64_t(storage.data()));
    module.variables.push_back(span);
    if (tokens.take("=")) {
      const bool is_list = tokens.take("{");
      for (uint64_t at = span.start; at == span.start || tokens.take(","); at += declared.element_bytes) {
        const int64_t value = tokens.number();
        if (at == span.end()) tokens.refuse("too many initial values");
        std::memcpy(reinterpret_cast<void *>(at), &value, declared.element_bytes);
      }
      if (is_list) tokens.expect("}");
    }
    tokens.expect(";");
  }

  void parse_shared_variable(bool is_dynamic, std::vector<Span> &others) {
    const Declaration declared = parse_declaration();
    tokens.expect(";");
    if (!is_dynamic) {
      others.push_back(define(declared, Space::SHARED, first_free_shared(others)));
      return;
    }
    // Its address depends on the kernel that is launched.
    const Register start = module.new_register({0, find_special_register("dynamic shared memory")});
    scopes.back().names[declared.name] = {Operand::VARIABLE, start, 0, false, 0, Space::SHARED};
    module.dynamic_shared_alignment = std::max<uint32_t>(module.dynamic_shared_alignment, declared.alignment);
  }

  void parse_registers() {
    const Type *type = find_type(tokens.next().substr(1));
    if (!type) tokens.refuse("unknown type of register");
    const int bits = type->bits * type->elements;
    do {
      const std::string name = tokens.next();
      if (tokens.take("<")) {
        tokens.number(), tokens.expect(">");
        scopes.back().register_families[name] = bits;
      } else {
        scopes.back().names[name] = {Operand::REGISTER, module.new_register(), bits};
      }
    } while (tokens.take(","));
    tokens.expect(";");
  }

  std::vector<Span> parse_parameters(bool of_kernel) {
    std::vector<Span> spans;
    if (!tokens.take("(")) return spans;
    for (; !tokens.take(")"); tokens.take(",")) {
      tokens.expect(".param");
      const Declaration declared = parse_declaration();
      const uint64_t first_free = spans.empty() ? 0 : spans.back().end();
      spans.push_back(of_kernel ? define(declared, Space::PARAMETER, first_free) : define_local(declared));
    }
    return spans;
  }

  Dimensions parse_dimensions() {
    Dimensions sizes = {uint32_t(tokens.number()), 1, 1};
    if (tokens.take(",")) sizes.y = tokens.number();
    if (tokens.take(",")) sizes.z = tokens.number();
    return sizes;
  }

  void parse_function(bool is_kernel) {
    scopes.emplace_back();
    const std::vector<Span> results = parse_parameters(false);
    function_name = tokens.next();
    function = &module.functions[function_name];
    function->is_kernel = is_kernel;
    function->results = results;
    function->parameters = parse_parameters(is_kernel);
    function->shared_variables = shared_by_all;
    function->caller = module.new_register();
    for (;;) {
      if (tokens.take(".maxntid")) function->max_block = parse_dimensions();
      else if (tokens.take(".reqntid")) function->required_block = parse_dimensions();
      else if (tokens.take(".reqnctapercluster")) function->required_cluster = parse_dimensions();
      else if (tokens.take(".maxnreg")) function->max_registers = tokens.number();
      else if (tokens.take(".minnctapersm")) tokens.number();
      else if (!tokens.take(".explicitcluster") && !tokens.take(".noreturn")) break;
    }
    if (!tokens.take(";")) {
      function->start = module.code.size();
      tokens.expect("{");
      const int last_line = parse_block();
      // A function may run off its end.
      module.code.push_back({module, last_line, "ret"});
      name_function(module.code.back());
    }
    scopes.pop_back();
  }

  // Returns the line of its closing brace.
  int parse_block() {
    scopes.emplace_back().first_instruction = module.code.size();
    while (tokens.peek() != "}") {
      if (skip_annotation()) continue;
      if (tokens.take("{")) parse_block();
      else if (tokens.take(".reg")) parse_registers();
      else if (tokens.take(".local") || tokens.take(".param"))
        define_local(parse_declaration()), tokens.expect(";");
      else if (function->is_kernel && tokens.take(".shared"))
        parse_shared_variable(false, function->shared_variables);
      else parse_statement();
    }
    resolve_labels(scopes.back());
    scopes.pop_back();
    const int line = tokens.line();
    tokens.expect("}");
    return line;
  }

  void resolve_labels(const Scope &scope) {
    for (size_t at = scope.first_instruction; at < module.code.size(); at++)
      for (Operand &operand : module.code[at].operands)
        if (operand.kind == Operand::NAME && operand.number < 0 && scope.labels.count(operand.name))
          operand.number = scope.labels.at(operand.name);
  }

  void parse_statement() {
    Instruction in = {module, tokens.line()};
    if (tokens.take("@")) in.guard = parse_value(in);
    if (in.guard && in.guard->kind != Operand::REGISTER) tokens.refuse("expected a predicate");
    const std::string word = tokens.next();
    if (word[0] == '.') in.refuse("unknown directive");
    if (tokens.take(":")) {
      scopes.back().labels[word] = module.code.size();
      return;
    }
    size_t dot = word.find('.');
    in.opcode = word.substr(0, dot);
    while (dot != word.npos) {
      const size_t start = dot + 1;
      dot = word.find('.', start);
      in.modifiers.push_back(word.substr(start, dot - start));
    }
    if (tokens.peek() != ";") do
        in.operands.push_back(parse_operand(in));
      while (tokens.take(","));
    tokens.expect(";");
    if (in.opcode == "ret") name_function(in);
    module.code.push_back(std::move(in));
  }

  // `ret` gets the function that it leaves as an operand.
  void name_function(Instruction &in) {
    in.operands.push_back({Operand::NAME});
    in.operands.back().name = function_name;
  }

  Operand parse_operand(Instruction &in) {
    if (tokens.take("[")) return parse_address(in);
    Operand list = {Operand::LIST};
    if (const char *end = tokens.take("{") ? "}" : tokens.take("(") ? ")" : nullptr) {
      for (; !tokens.take(end); tokens.take(",")) list.parts.push_back(parse_value(in));
      return list;
    }
    const Operand first = parse_value(in);
    if (!tokens.take("|")) return first;
    list.parts = {first, parse_value(in)};
    return list;
  }

  Operand parse_address(Instruction &in) {
    const Operand base = parse_value(in);
    if (base.kind == Operand::NAME) in.refuse("unknown name " + base.name);
    Operand address = {Operand::ADDRESS, base.value, base.kind == Operand::REGISTER ? base.bits : 64};
    address.space = base.space;
    if (tokens.take("+") || tokens.peek() == "-") address.number = tokens.number();
    if (tokens.take(",")) address.parts = parse_operand(in).parts;
    tokens.expect("]");
    return address;
  }

  Operand parse_value(Instruction &in) {
    const bool is_negated = tokens.take("!");
    Operand operand = {Operand::CONSTANT};
    if (tokens.is_at_number()) operand.value = module.constant(operand.number = tokens.number());
    else operand = look_up(tokens.next());
    operand.is_negated = is_negated;
    if (operand.kind != Operand::NAME) in.registers.push_back(operand.value);
    return operand;
  }

  Operand look_up(const std::string &name) {
    const std::string prefix = name.substr(0, name.find_last_not_of("0123456789") + 1);
    for (auto scope = scopes.rbegin(); scope != scopes.rend(); ++scope) {
      if (const auto found = scope->names.find(name); found != scope->names.end()) return found->second;
      const auto family = scope->register_families.find(prefix);
      if (prefix != name && family != scope->register_families.end())
        return scope->names[name] = {Operand::REGISTER, module.new_register(), family->second};
    }
    const SpecialRegister special = find_special_register(name);
    if (special || name == "_")
      return scopes[0].names[name] = {Operand::REGISTER, module.new_register({POISON, special}), 32};
    return {Operand::NAME, {-1}, 0, false, -1, Space::GENERIC, name};
  }
};

}  // namespace

Module::Module(const std::string &source) {
  for (size_t start = 0, end = 0; end != source.npos; start = end + 1) {
    end = source.find('\n', start);
    lines.push_back(source.substr(start, end - start));
  }
  Parser(source, *this).parse_module();
  for (Instruction &instruction : code) decode(instruction);
}
