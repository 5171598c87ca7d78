#pragma once

#include <functional>
#include <limits>
#include <vector>

#include "graph/graph.hpp"

namespace spotweld {

/// For each node, how many operands and outputs refer to it. Nodes that no output needs count for nothing.
std::vector<int> count_uses(const Graph& graph);

/// Copies a graph node by node, in order and without its dead nodes. A rule may stand in for any copy.
class Rewriter {
 public:
  /// Returns the node's replacement in the new graph, or a null tensor to keep it.
  using Rule = std::function<Tensor(Rewriter&, const Node&)>;

  static Graph apply(const Graph& source, const Rule& rule, int max_ops = std::numeric_limits<int>::max());

  /// The source's nodes, for matching.
  const Node& operator[](NodeId id) const { return source_[id]; }
  [[nodiscard]] int uses(NodeId id) const { return uses_[id]; }
  [[nodiscard]] NodeId current() const { return current_; }
  /// What a node before the current one has become. Null if it is dead.
  Tensor operator()(NodeId id) const { return copies_[id]; }
  /// A node as it stands, over the new operands.
  Tensor copy(const Node& node);

 private:
  Rewriter(const Graph& source, int max_ops)
      : source_(source), uses_(count_uses(source)), copies_(source.size()), result_(max_ops) {}

  const Graph& source_;
  std::vector<int> uses_;
  std::vector<Tensor> copies_;
  Graph result_;
  NodeId current_ = 0;
};

}  // namespace spotweld
