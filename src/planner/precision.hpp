#pragma once

#include <vector>

#include "graph/graph.hpp"

namespace spotweld {

/// Where values are rounded, and where fp32 is not enough for them.
class Precision {
 public:
  explicit Precision(const Graph& graph);

  /// A node that is in memory anywhere is rounded wherever it is computed, so that all of its users see one value.
  void mark_stored(NodeId id) { stored_[id] = true; }
  /// Whether a cast to its type must follow the node.
  [[nodiscard]] bool rounds(NodeId id) const;

  /// Whether a node may hold an integer that fp32 would round. That is harmless on its way into a floating result.
  [[nodiscard]] bool outgrows_fp32(NodeId id) const;
  [[nodiscard]] bool computes_in_fp64(NodeId id) const;

 private:
  [[nodiscard]] double bound(const Node& node) const;

  const Graph& graph_;
  std::vector<bool> stored_;
  std::vector<double> bounds_;  ///< On each node's magnitude.
};

}  // namespace spotweld
