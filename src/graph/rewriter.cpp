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
  std::vector<Tensor> args;
  args.reserve(node.args.size());
  for (const NodeId arg : node.args) args.push_back(copies_[arg]);
  return result_.add(node.op, args, node.shape, node.dtype, node.attribute);
}

Graph Rewriter::apply(const Graph& source, const Rule& rule, int max_ops) {
  Rewriter rewriter(source, max_ops);
  Graph& result = rewriter.result_;
  for (NodeId id = 0; id < source.size(); ++id) {
    const Node& node = source[id];
    Tensor& copy = rewriter.copies_[id];
    result.set_label(node.label);
    if (node.op == Op::Input) {
      const auto& [name, strides, aligned] = node.as<InputInfo>();
      copy = result.input(name, node.shape, node.dtype, strides, aligned);
    } else if (node.op == Op::Scalar) {
      copy = result.scalar(node.as<std::string>(), node.dtype);
    } else if (rewriter.uses(id) > 0) {
      copy = rule(rewriter, node);
      if (!copy) copy = rewriter.copy(node);
      check(copy->shape == node.shape && copy->dtype == node.dtype, "planner: a rewrite changed the result of {}",
            name(node.op));
    }
  }
  for (const Output& output : source.outputs()) {
    if (output.updates >= 0) {
      result.update(rewriter(output.updates), rewriter(output.value));
    } else {
      result.output(output.name, rewriter(output.value), output.segment, output.strides);
    }
  }
  for (const std::string& name : source.fleeting()) result.mark_fleeting(name);
  return std::move(result);
}

}  // namespace spotweld
