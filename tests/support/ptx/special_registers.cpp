#include "machine.h"

namespace {

using Getter = Dimensions (*)(const Warp &, int lane);

Dimensions thread_index(const Warp &warp, int lane) {
  return warp.launch.options.block.unravel(WARP * warp.number + lane);
}
Dimensions block_size(const Warp &warp, int) { return warp.launch.options.block; }
Dimensions block_index(const Warp &warp, int) { return warp.block.index; }
Dimensions grid_size(const Warp &warp, int) { return warp.launch.options.grid; }
Dimensions index_in_cluster(const Warp &warp, int) {
  return warp.launch.options.cluster.unravel(warp.block.rank);
}
Dimensions cluster_size(const Warp &warp, int) { return warp.launch.options.cluster; }
Dimensions cluster_index(const Warp &warp, int) { return warp.cluster.index; }
Dimensions cluster_count(const Warp &warp, int) {
  const Dimensions grid = warp.launch.options.grid, size = warp.launch.options.cluster;
  return {grid.x / size.x, grid.y / size.y, grid.z / size.z};
}

using Table = std::map<std::string, SpecialRegister>;

template <Getter GET>
void add_dimensions(Table &table, const std::string &name) {
  table[name + ".x"] = [](const Warp &warp, int lane) -> uint64_t { return GET(warp, lane).x; };
  table[name + ".y"] = [](const Warp &warp, int lane) -> uint64_t { return GET(warp, lane).y; };
  table[name + ".z"] = [](const Warp &warp, int lane) -> uint64_t { return GET(warp, lane).z; };
}

Table make_table() {
  Table table;
  add_dimensions<thread_index>(table, "%tid");
  add_dimensions<block_size>(table, "%ntid");
  add_dimensions<block_index>(table, "%ctaid");
  add_dimensions<grid_size>(table, "%nctaid");
  add_dimensions<index_in_cluster>(table, "%cluster_ctaid");
  add_dimensions<cluster_size>(table, "%cluster_nctaid");
  add_dimensions<cluster_index>(table, "%clusterid");
  add_dimensions<cluster_count>(table, "%nclusterid");
  table["%laneid"] = [](const Warp &, int lane) -> uint64_t { return lane; };
  table["%lanemask_lt"] = [](const Warp &, int lane) { return low_bits(lane); };
  table["%cluster_ctarank"] = [](const Warp &warp, int) -> uint64_t { return warp.block.rank; };
  table["%cluster_nctarank"] = [](const Warp &warp, int) { return warp.launch.options.cluster.count(); };
  table["%dynamic_smem_size"] = [](const Warp &warp, int) { return warp.launch.shared_spans.back().size; };
  table["dynamic shared memory"] = [](const Warp &warp, int) {
    return warp.launch.shared_spans.back().start;
  };
  return table;
}

}  // namespace

SpecialRegister find_special_register(const std::string &name) {
  static const Table table = make_table();
  const auto found = table.find(name);
  return found == table.end() ? nullptr : found->second;
}
