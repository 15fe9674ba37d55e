// Sets up a launch, and gives its clusters and their warps their turns in a seeded order.
#include <algorithm>
#include <numeric>

#include "machine.h"

namespace {

constexpr uint64_t PARAMETER_ALIGNMENT = 256, MAX_THREADS = 1024, MAX_CLUSTER_BLOCKS = 16;

void require(bool condition, const char *what) {
  if (!condition) throw Fault{INVALID_LAUNCH, what};
}

void check_shape(const Function &kernel, const LaunchOptions &options) {
  const Dimensions grid = options.grid, block = options.block, cluster = options.cluster;
  require(grid.count() && block.count() && cluster.count(), "a dimension is zero");
  require(grid.x < 1u << 31 && grid.y < 1 << 16 && grid.z < 1 << 16, "the grid is too large");
  require(block.count() <= (kernel.max_block.x ? kernel.max_block.count() : MAX_THREADS), "too many threads");
  require(!(kernel.required_block.x && kernel.required_block != block), "the block is not that of .reqntid");
  require(!(kernel.required_cluster.x && kernel.required_cluster != cluster),
          "the cluster is not that of .reqnctapercluster");
  require(cluster.count() <= MAX_CLUSTER_BLOCKS, "the cluster is too large");
  require(!(grid.x % cluster.x || grid.y % cluster.y || grid.z % cluster.z),
          "the grid is not made of whole clusters");
}

std::vector<Allocation> without_overlaps(std::vector<Allocation> all) {
  std::sort(all.begin(), all.end(), [](const Span &a, const Span &b) { return a.start < b.start; });
  std::vector<Allocation> merged;
  for (const Allocation &next : all) {
    if (!merged.empty() && next.start <= merged.back().end() && next.is_constant == merged.back().is_constant)
      merged.back().size = std::max(merged.back().end(), next.end()) - merged.back().start;
    else if (next.size) merged.push_back(next);
  }
  return merged;
}

// Register files and shadows are kept from launch to launch, as allocating them would take most of the time.
thread_local std::vector<Values> register_files;
thread_local std::array<Shadow, MAX_CLUSTER_BLOCKS> shadows;

}  // namespace

Launch::Launch(const Module &module, const Function &kernel, const LaunchOptions &given, void **values,
               const std::vector<Span> &memory)
    : module(module), kernel(kernel), options(given), shared_spans(kernel.shared_variables) {
  if (!options.cluster.x)
    options.cluster = kernel.required_cluster.x ? kernel.required_cluster : Dimensions{1, 1, 1};
  check_shape(kernel, options);

  parameters.size = kernel.parameters.empty() ? 0 : kernel.parameters.back().end();
  parameter_storage.assign(parameters.size + PARAMETER_ALIGNMENT, POISON_BYTE);
  parameters.start = round_up(uint64_t(parameter_storage.data()), PARAMETER_ALIGNMENT);
  for (const Span &parameter : kernel.parameters)
    std::memcpy(reinterpret_cast<void *>(parameters.start + parameter.start), *values++, parameter.size);

  allocations.push_back({parameters, true});
  for (const Span &variable : module.variables) allocations.push_back({variable, true});
  for (const Span &span : memory) allocations.push_back({span, false});
  allocations = without_overlaps(allocations);

  shared_spans.push_back({round_up(first_free_shared(shared_spans), module.dynamic_shared_alignment),
                          options.dynamic_shared_bytes});
}

// SplitMix64.
uint64_t Launch::random() {
  uint64_t mixed = options.seed += 0x9e3779b97f4a7c15;
  mixed = (mixed ^ mixed >> 30) * 0xbf58476d1ce4e5b9;
  mixed = (mixed ^ mixed >> 27) * 0x94d049bb133111eb;
  return mixed ^ mixed >> 31;
}

void Launch::run() {
  const Dimensions grid = options.grid, size = options.cluster;
  const Dimensions clusters = {grid.x / size.x, grid.y / size.y, grid.z / size.z};
  std::vector<uint64_t> order(clusters.count());
  std::iota(order.begin(), order.end(), 0);
  for (size_t left = order.size(); left; left--) {
    std::swap(order[random() % left], order[left - 1]);
    Cluster(*this, clusters.unravel(order[left - 1])).run();
  }
}

Cluster::Cluster(Launch &launch, Dimensions index) : launch(launch), index(index) {
  const Dimensions size = launch.options.cluster;
  const size_t warps = (launch.options.block.count() + WARP - 1) / WARP,
               registers = launch.module.registers.size();
  if (register_files.size() < size.count() * warps * registers)
    register_files.resize(size.count() * warps * registers);
  for (uint32_t rank = 0; rank < size.count(); rank++) {
    const Dimensions within = size.unravel(rank);
    blocks.push_back({*this,
                      {index.x * size.x + within.x, index.y * size.y + within.y, index.z * size.z + within.z},
                      rank});
    Block &block = blocks.back();
    block.shared_memory.assign(launch.shared_spans.back().end(), POISON_BYTE);
    block.shadow = &shadows[rank];
    block.shadow->reset(block.shared_memory.size());
    for (uint32_t number = 0; number < warps; number++)
      block.warps.emplace_back(block, number, &register_files[(rank * warps + number) * registers]);
    block.warps[launch.random() % warps].runs_in_parts = true;
  }
}

// A warp runs for as long as it can, whatever the others have done.
void Cluster::run() {
  std::vector<Warp *> running;
  for (Block &block : blocks)
    for (Warp &warp : block.warps) running.push_back(&warp);
  // The first `stuck` of them have been unable to go on since anything last happened.
  for (size_t stuck = 0; !running.empty();) {
    if (stuck == running.size()) {
      std::string waits;
      for (const Block &block : blocks)
        for (const Warp &warp : block.warps) waits += warp.describe_waits();
      throw Fault{DEADLOCK, "no warp can go on" + waits};
    }
    std::swap(running[stuck], running[stuck + launch.random() % (running.size() - stuck)]);
    Warp &warp = *running[stuck];
    const bool has_run = warp.run();
    if (warp.has_exited()) running.erase(running.begin() + stuck);
    stuck = has_run ? 0 : stuck + 1;
  }
  // It would land in the memory of another block.
  if (!in_flight.empty())
    throw Fault{IN_FLIGHT, "nothing has awaited the operation of " + describe(in_flight.begin()->second)};
}

std::string Cluster::describe(const Access &access) const {
  const std::string place = launch.module.quote(access.line);
  for (const Block &block : blocks)
    for (const Warp &warp : block.warps)
      if (warp.first_agent == access.first_agent)
        return warp.describe(first_of(access.lanes)) + " at " + place;
  return place + ", which completed on an mbarrier";
}

bool Block::has_exited() const {
  return std::all_of(warps.begin(), warps.end(), [](const Warp &warp) { return warp.has_exited(); });
}
