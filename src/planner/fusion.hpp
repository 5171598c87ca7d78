// A kernel while the partition still grows it: graph nodes, not yet instructions.
#pragma once

#include <map>
#include <optional>
#include <set>

#include "plan/plan.hpp"
#include "planner/precision.hpp"

namespace spotweld {

/// Bounds a kernel's registers and arguments, and with them the time to plan and compile it.
constexpr int kMaxCone = 40;
constexpr int kMaxFusion = 80;

/// The nodes of one program.
struct Body {
  std::set<NodeId> computed;
  std::map<NodeId, Access> loads;  ///< Each over its node's own shape.

  [[nodiscard]] bool has(NodeId id) const { return computed.contains(id) || loads.contains(id); }
};

/// A `Store` of a node.
struct Write {
  NodeId value = 0;
  BufferId buffer = -1;
  Strides strides;
  int64_t offset = 0;
};

struct Fusion {
  Shape shape;
  int segment = 0;
  std::string label;
  Core core;
  Body body;
  Body prologue;  ///< Of a pooling core.
  NodeId core_node = -1;
  std::vector<Write> stores;
  std::vector<std::pair<NodeId, BufferId>> reductions;
  std::optional<AxisRange> reduced;
  bool direct = false;
  std::map<Shape, int> finishers;  ///< The fusion that reads this one's partial results, for each shape that they have.

  [[nodiscard]] bool is_full() const {
    return length(body.computed) + length(body.loads) > kMaxFusion || length(stores) > kMaxFusion;
  }
  void attach(NodeId id, Core own) {
    core = std::move(own);
    core_node = id;
    body.computed.insert(id);
  }
};

Kernel emit(const Graph& graph, const Fusion& fusion, const Precision& precision);

}  // namespace spotweld
