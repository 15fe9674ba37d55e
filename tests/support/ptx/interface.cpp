// What executor.py calls. A function that fails returns null or false, and fills in `report`.
#include "machine.h"

// `_Report` in executor.py. The texts last until this thread's next fault.
struct Report {
  const char *kind, *message, *assertion, *file;
  int line;
};

template <class F>
static auto reporting(Report *report, F f) -> decltype(f()) {
  thread_local Fault last;
  try {
    return f();
  } catch (const Fault &fault) {
    last = fault;
    *report = {last.kind, last.message.c_str(), last.assertion.c_str(), last.file.c_str(), last.line};
    return {};
  }
}

#pragma GCC visibility push(default)
extern "C" {

Module *ptx_load(const char *source, Report *report) {
  return reporting(report, [&] { return new Module(source); });
}

void ptx_unload(Module *module) { delete module; }

const Function *ptx_kernel(const Module *module, const char *name) {
  const auto found = module->functions.find(name);
  return found != module->functions.end() && found->second.is_kernel ? &found->second : nullptr;
}

// Zero beyond the last.
uint64_t ptx_parameter_bytes(const Function *kernel, uint64_t at) {
  return at < kernel->parameters.size() ? kernel->parameters[at].size : 0;
}

uint64_t ptx_static_shared_bytes(const Function *kernel) {
  uint64_t bytes = 0;
  for (const Span &variable : kernel->shared_variables) bytes += variable.size;
  return bytes;
}

bool ptx_launch(const Module *module, const Function *kernel, const LaunchOptions *options, void **values,
                const Span *memory, uint64_t span_count, Report *report) {
  return reporting(report, [&] {
    Launch(*module, *kernel, *options, values, {memory, memory + span_count}).run();
    return true;
  });
}
}
#pragma GCC visibility pop
