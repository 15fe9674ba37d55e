// Branches, calls, and the functions that the driver supplies.
#include <cstdio>
#include <utility>

#include "memory.h"

namespace {

Action branch(Instruction &in) {
  in.take("uni");
  const Operand &label = in.operand(0);
  if (label.kind != Operand::NAME || label.number < 0) in.refuse("unknown label");
  return [target = label.number](Warp &warp) { warp.jump(warp.active, target); };
}

uint8_t *local(Warp &warp, int lane, Span span) {
  return locate(warp, lane, Space::LOCAL, span.start, span.size, 1).data;
}

uint64_t argument(Warp &warp, int lane, Span span) {
  uint64_t value = 0;
  std::memcpy(&value, local(warp, lane, span), std::min<size_t>(span.size, 8));
  return value;
}

std::string string_at(Warp &warp, int lane, uint64_t address) {
  std::string result;
  while (const char c = *locate(warp, lane, Space::GENERIC, address++, 1, 1).data) result += c;
  return result;
}

// The values lie one after another from `values`, each aligned to its size.
std::string formatted(Warp &warp, int lane, const std::string &format, uint64_t values) {
  const auto next = [&](uint32_t bytes) {
    uint64_t value = 0;
    values = round_up(values, bytes) + bytes;
    load(warp, lane, Space::GENERIC, values - bytes, &value, bytes);
    return value;
  };
  std::string result;
  for (size_t at = 0; at < format.size(); at++) {
    if (format[at] != '%') {
      result += format[at];
      continue;
    }
    const size_t end = format.find_first_not_of("0123456789.+-# lh", at + 1);
    if (end == format.npos || !std::strchr("%scdiuoxXeEfFgGaA", format[end]))
      warp.fault(ILLEGAL_INSTRUCTION, lane, "cannot print the format " + format);
    const std::string field = format.substr(at, end + 1 - at);
    const char kind = format[at = end];
    if (kind == '%') result += '%';
    else if (kind == 's') result += text(field.c_str(), string_at(warp, lane, next(8)).c_str());
    else if (std::strchr("eEfFgGaA", kind)) result += text(field.c_str(), from_bits<double>(next(8)));
    else if (field.find('l') != field.npos) result += text(field.c_str(), next(8));
    else result += text(field.c_str(), uint32_t(next(4)));
  }
  return result;
}

Action print(const std::vector<Span> &arguments) {
  return [=](Warp &warp) {
    for (int lane : each(warp.active)) {
      const std::string format = string_at(warp, lane, argument(warp, lane, arguments[0]));
      std::fputs(formatted(warp, lane, format, argument(warp, lane, arguments[1])).c_str(), stdout);
    }
    std::fflush(stdout);
  };
}

Action fail_assertion(const std::vector<Span> &arguments) {
  return [=](Warp &warp) {
    const int lane = first_of(warp.active), line = argument(warp, lane, arguments[2]);
    const std::string message = string_at(warp, lane, argument(warp, lane, arguments[0]));
    const std::string file = string_at(warp, lane, argument(warp, lane, arguments[1]));
    const std::string all =
        text("%s:%d: %s\n  in %s", file.c_str(), line, message.c_str(), warp.describe(lane).c_str());
    throw Fault{ASSERTION, all, message, file, line};
  };
}

// `call (results), function, (arguments)`, of which either list may be missing.
struct Call {
  std::string name;
  std::vector<Span> results, arguments;

  explicit Call(const Instruction &in) {
    for (const Operand &operand : in.operands) {
      if (operand.kind == Operand::NAME) name = operand.name;
      for (const Operand &part : operand.parts) {
        if (part.space != Space::LOCAL) in.refuse("expected a .param variable");
        (name.empty() ? results : arguments).push_back({uint64_t(part.number), uint64_t(part.bits / 8)});
      }
    }
  }
};

void copy_each(Warp &warp, int lane, const std::vector<Span> &to, const std::vector<Span> &from) {
  for (size_t at = 0; at < to.size(); at++)
    std::memcpy(local(warp, lane, to[at]), local(warp, lane, from[at]), std::min(to[at].size, from[at].size));
}

Action call(Instruction &in) {
  in.take("uni");
  const Call site(in);
  if (!in.module.functions.count(site.name)) in.refuse("unknown function");
  const Function &callee = in.module.functions.at(site.name);
  if (site.arguments.size() != callee.parameters.size() || site.results.size() > callee.results.size())
    in.refuse("the call does not match the function");
  if (site.name == "vprintf") return print(site.arguments);
  if (site.name == "__assertfail") return fail_assertion(site.arguments);
  if (callee.start < 0) in.refuse("the function has no body");
  in.registers.push_back(callee.caller);
  return [site, &callee](Warp &warp) {
    for (int lane : each(warp.active)) {
      if (warp[callee.caller][lane] != POISON) warp.fault(UNSUPPORTED, lane, "a recursive call");
      warp[callee.caller][lane] = warp.pc;
      copy_each(warp, lane, callee.parameters, site.arguments);
    }
    warp.jump(warp.active, callee.start);
  };
}

Action exit_thread(Instruction &) {
  return [](Warp &warp) { warp.exit(warp.active); };
}

Action return_to_caller(Instruction &in) {
  in.take("uni");
  const Function &function = in.module.functions.at(in.operand(0).name);
  if (function.is_kernel) return exit_thread(in);
  return [&function](Warp &warp) {
    for (int lane : each(warp.active)) {
      const int caller = std::exchange(warp[function.caller][lane], POISON);
      copy_each(warp, lane, Call(warp.launch.module.code[caller]).results, function.results);
      warp.jump(1u << lane, caller + 1);
    }
  };
}

Action trap(Instruction &) {
  return [](Warp &warp) { warp.fault(TRAP, first_of(warp.active), "the kernel has aborted"); };
}

Action sleep(Instruction &) {
  return [](Warp &warp) { warp.yield(); };
}

Action await_previous_kernel(Instruction &) {
  return [](Warp &warp) { warp.has_awaited_previous_kernel |= warp.active; };
}

// Launches run one after another, so the next one cannot start early.
Action let_next_kernel_start(Instruction &) {
  return [](Warp &) {};
}

// A warp can take only the registers that others of its block have given back. That is checked if the
// kernel says with `.maxnreg` how many each starts with.
Action set_register_count(Instruction &in) {
  const bool increases = in.take("inc");
  if (!increases) in.require("dec");
  in.take_sync_aligned(), in.require("u32");
  const uint32_t count = in.constant(0);
  if (count < 24 || count > 256 || count % 8) in.refuse("expected a multiple of 8 from 24 to 256");
  return [=](Warp &warp) {
    if (!warp.register_count) return;
    if (increases ? count < warp.register_count : count > warp.register_count)
      warp.fault(ILLEGAL_INSTRUCTION, 0, text("the warp has %u registers", warp.register_count));
    warp.wait_until(warp.active, [=, &warp] {
      if (warp.block.spare_registers + warp.register_count < count) return false;
      warp.block.spare_registers += std::exchange(warp.register_count, count) - count;
      return true;
    });
  };
}

const Opcodes OPCODES = {
    {"bra", branch},
    {"call", call},
    {"ret", return_to_caller},
    {"exit", exit_thread},
    {"trap", trap},
    {"nanosleep.u32", sleep},
    {"griddepcontrol.wait", await_previous_kernel},
    {"griddepcontrol.launch_dependents", let_next_kernel_start},
    {"setmaxnreg", set_register_count},
};

}  // namespace
