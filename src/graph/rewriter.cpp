#include "graph/rewriter.hpp"

#include "base/check.hpp"

namespace spotweld {

std::vector<int> count_uses(const Graph& graph) {
  std::vector<int> uses(graph.size());
  for (const Output& output : graph.outputs()) ++uses[output.value];
  for (NodeId id = graph.size() - 1; id >= 0; --id) {
    if (graph[id].is_awaited()) ++uses[id];
    if (uses[id] == 0) continue;
    for (const NodeId arg : graph[id].args) ++uses[arg];
  }
  return uses;
}

Tensor Rewriter::copy(const Node& node) {
  std::vector<NodeId> args = node.args;
  for (NodeId& arg : args) arg = copies_[arg].id;
  return {&result_, result_.insert(node.op, std::move(args), node.shape, node.dtype, node.attribute)};
}

Graph Rewriter::apply(const Graph& source, const Rule& rule, int max_ops) {
  Rewriter rewriter(source, max_ops);
  Graph& result = rewriter.result_;
  result.known_.reserve(source.size());
  result.outputs_.reserve(source.outputs().size());
  for (NodeId id = 0; id < source.size(); ++id) {
    const Node& node = source[id];
    Tensor& copy = rewriter.copies_[id];
    result.set_label(node.label);
    if (node.op == Op::Input || node.op == Op::Scalar) {
      copy = rewriter.copy(node);
      (node.op == Op::Input ? result.inputs_ : result.scalars_).push_back(copy.id);
    } else if (rewriter.uses(id) > 0) {
      rewriter.current_ = id;
      copy = rule(rewriter, node);
      if (!copy) copy = rewriter.copy(node);
      check(copy->shape == node.shape && copy->dtype == node.dtype, "planner: a rewrite changed the result of {}",
            name(node.op));
    }
  }
  for (Output output : source.outputs()) {
    output.value = rewriter(output.value).id;
    if (output.updates >= 0) output.updates = rewriter(output.updates).id;
    result.outputs_.push_back(std::move(output));
  }
  result.fleeting_ = source.fleeting_;
  return std::move(result);
}

}  // namespace spotweld
