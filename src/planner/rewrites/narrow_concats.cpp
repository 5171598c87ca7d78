// Under autocast an interpolation gives fp32, which widens the concatenation behind it until a convolution rounds that.
#include "graph/slicing.hpp"
#include "planner/rewrites/patterns.hpp"
#include "planner/rewrites/rewrites.hpp"

namespace spotweld::rewrites {

Graph narrow_concats(const Graph& source, Scope /*scope*/) {
  return Rewriter::apply(source, [](Rewriter& graph, const Node& node) -> Tensor {
    if (node.op != Op::Cast || !is_half(node.dtype)) return {};
    const Node& whole = graph[node.args[0]];
    if (whole.op != Op::Concat || whole.dtype != DType::Float32 || graph.uses(node.args[0]) > 1) return {};
    std::vector<Tensor> pieces;
    pieces.reserve(whole.args.size());
    for (const NodeId piece : whole.args) pieces.push_back(cast(unwidened(graph(piece)), node.dtype));
    return concat(pieces, concat_axis(whole));
  });
}

}  // namespace spotweld::rewrites
