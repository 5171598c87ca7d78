#include "planner/rewrites/patterns.hpp"
#include "planner/rewrites/rewrites.hpp"

namespace spotweld::rewrites {

Graph pool_first(const Graph& source, Scope /*scope*/) {
  std::set<NodeId> chosen;
  for (NodeId id = 0; id < source.size(); ++id) {
    if (source[id].op == Op::Second) chosen.insert(source[id].args[0]);
  }
  return Rewriter::apply(source, [&](Rewriter& graph, const Node& node) -> Tensor {
    // Where a window has nothing positive the two orders choose different taps, so nobody may see the choice.
    if (node.op != Op::MaxPool || chosen.contains(graph.current())) return {};
    const NodeId input = node.args[0];
    if (graph[input].op != Op::Relu || graph.uses(input) != 1 || graph(input).arg(0)->dtype != node.dtype) return {};
    const Tensor x = graph(input).arg(0);
    return relu(x.graph->add(Op::MaxPool, {x}, node.shape, node.dtype, node.attribute));
  });
}

}  // namespace spotweld::rewrites
