#include "graph/slicing.hpp"
#include "planner/rewrites/patterns.hpp"
#include "planner/rewrites/rewrites.hpp"

namespace spotweld::rewrites {
namespace {

/// Equal nodes are built once, so a piece that several norms see has its statistics taken once.
Moments moments_by_piece(Tensor x, std::map<NodeId, Moments>& known, int depth = 16) {
  if (!joins_channels((*x.graph)[x.id]) || (depth == 0 && !known.contains(x.id))) return moments(x);
  if (known.contains(x.id)) return known[x.id];
  std::vector<Tensor> means;
  std::vector<Tensor> variances;
  for (int i = 0; i < length(x->args); ++i) {
    const auto [mean, variance] = moments_by_piece(x.arg(i), known, depth - 1);
    means.push_back(mean);
    variances.push_back(variance);
  }
  return known[x.id] = {concat(means, 0), concat(variances, 0)};
}

}  // namespace

Graph split_moments(const Graph& source, Scope /*scope*/) {
  std::map<NodeId, Moments> known;
  return Rewriter::apply(source, [&](Rewriter& graph, const Node& node) -> Tensor {
    const Node& mean = node.op == Op::Second ? graph[node.args[0]] : node;
    if (mean.op != Op::Moments || mean.shape.size() > 1 || !joins_channels(graph[mean.args[0]])) return {};
    const Moments all = moments_by_piece(graph(mean.args[0]), known);
    return node.op == Op::Second ? all.variance : all.mean;
  });
}

}  // namespace spotweld::rewrites
