// A kernel while the partition still grows it: graph nodes, not yet instructions.
#pragma once

#include <map>
#include <optional>
#include <set>

#include "planner/plan.hpp"

namespace spotweld {

/// The nodes of one program.
struct Body {
  std::set<NodeId> computed;
  std::map<NodeId, Access> loads;  ///< Each over its node's own shape.

  [[nodiscard]] bool has(NodeId id) const { return computed.contains(id) || loads.contains(id); }
};

struct Group {
  Shape shape;
  int segment = 0;
  std::string label;
  Core core;
  Body body;
  Body prologue;  ///< Of a pooling core.
  NodeId core_node = -1;
  std::vector<std::pair<NodeId, BufferId>> stores;
  std::vector<std::pair<NodeId, BufferId>> reductions;
  std::optional<AxisRange> reduced;
  int finisher = -1;  ///< The group that reads this one's partial results.
};

/// `stored` marks the nodes that are in memory anywhere. They are rounded wherever they are computed, so that all
/// of their users see one value.
Kernel emit(const Graph& graph, const Group& group, const std::vector<bool>& stored);

}  // namespace spotweld
