#include "graph/attention.hpp"
#include "graph/gram.hpp"
#include "graph/group_norm.hpp"
#include "graph/norm.hpp"
#include "graph/rewriter.hpp"
#include "graph/softmax.hpp"
#include "planner/rewrites/rewrites.hpp"

namespace spotweld::rewrites {

Graph decompose(const Graph& source) {
  return Rewriter::apply(source, [](Rewriter& graph, const Node& node) -> Tensor {
    if (is_batch_norm(node.op)) return decompose_batch_norm(graph.copy(node));
    if (node.op == Op::GramNorm) return decompose_gram_norm(graph.copy(node));
    if (node.op == Op::GroupNorm) return decompose_group_norm(graph.copy(node));
    if (node.op == Op::Softmax) return decompose_softmax(graph.copy(node));
    if (node.op == Op::Attention) return decompose_attention(graph.copy(node));
    // Two Gram norms that are added, such as a block's tail and its shortcut, become one product.
    const auto joins = [&](NodeId arg) {
      const Node& norm = graph[arg];
      return norm.op == Op::GramNorm && graph.uses(arg) == 1 && norm.shape == node.shape && norm.dtype == node.dtype &&
             norm.args.size() == graph[node.args[0]].args.size();
    };
    if (node.op != Op::Add || !std::ranges::all_of(node.args, joins)) return {};
    return add_gram_norms(graph.copy(graph[node.args[0]]), graph.copy(graph[node.args[1]]), node.dtype);
  });
}

}  // namespace spotweld::rewrites
