// Under autocast an interpolation gives fp32, which widens the concatenation behind it until a convolution rounds that.
#include "graph/slicing.hpp"
#include "planner/rewrites/patterns.hpp"
#include "planner/rewrites/rewrites.hpp"

namespace spotweld::rewrites {
namespace {

using Rounded = std::map<std::pair<NodeId, DType>, Tensor>;

/// x in terms of what is rounded already, if it only repeats that, as a causal convolution's cache of frames does.
Tensor repeated(Tensor x, DType dtype, const Rounded& rounded, int depth = 8) {
  if (const auto found = rounded.find({unwidened(x).id, dtype}); found != rounded.end()) return found->second;
  if (depth == 0 || !(is_view(x->op) || x->op == Op::Concat)) return {};
  std::vector<Tensor> args;
  for (int i = 0; i < length(x->args); ++i) {
    if (!args.emplace_back(repeated(x.arg(i), dtype, rounded, depth - 1))) return {};
  }
  return x.graph->add(x->op, args, x->shape, dtype, x->attribute);
}

}  // namespace

Graph narrow_concats(const Graph& source, Scope /*scope*/) {
  Rounded rounded;
  return Rewriter::apply(source, [&](Rewriter& graph, const Node& node) -> Tensor {
    if (node.op != Op::Cast || !is_half(node.dtype)) return {};
    const auto round = [&](NodeId id) {
      const Tensor x = unwidened(graph(id));
      const Tensor known = repeated(x, node.dtype, rounded);
      return rounded[{x.id, node.dtype}] = known ? known : cast(x, node.dtype);
    };
    const Node& whole = graph[node.args[0]];
    if (whole.op != Op::Concat || whole.dtype != DType::Float32 || graph.uses(node.args[0]) > 1) {
      return rounded[{graph(node.args[0]).id, node.dtype}] = graph.copy(node);
    }
    std::vector<Tensor> pieces;
    std::ranges::transform(whole.args, std::back_inserter(pieces), round);
    return concat(pieces, concat_axis(whole));
  });
}

}  // namespace spotweld::rewrites
