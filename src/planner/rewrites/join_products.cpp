#include "planner/rewrites/patterns.hpp"
#include "planner/rewrites/rewrites.hpp"

namespace spotweld::rewrites {

Graph join_products(const Graph& source, Scope /*scope*/) {
  return Rewriter::apply(source, [](Rewriter& graph, const Node& node) -> Tensor {
    if (node.op != Op::Add) return {};
    std::vector<Tensor> convs;
    Tensor bias;
    for (const NodeId arg : node.args) {
      const auto match = match_conv(graph, arg);
      if (!match || graph[arg].shape != node.shape || graph[arg].dtype != node.dtype) return {};
      if (!is_plain(graph, graph[match->conv])) return {};
      // A strided dgrad visits its pixels in an order of its own.
      const auto scatters = [](const Term& term) { return term.transposed && is_strided(term.window); };
      if (std::ranges::any_of(graph[match->conv].as<std::vector<Term>>(), scatters)) return {};
      // An exact product would take one in TF32 off the tensor cores.
      const bool tf32 = graph[match->conv].term().tf32;
      if (!convs.empty() && convs[0]->term().tf32 != tf32) return {};
      convs.push_back(graph(match->conv));
      if (match->bias < 0) continue;
      const Tensor more = graph(match->bias);
      bias = bias ? pointwise(Op::Add, {bias, more}, accumulator(node.dtype)) : more;
    }
    return bias ? pointwise(Op::Add, {join(convs), bias}, node.dtype) : join(convs);
  });
}

}  // namespace spotweld::rewrites
