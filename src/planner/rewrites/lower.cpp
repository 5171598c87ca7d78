#include "graph/gram.hpp"
#include "graph/norm.hpp"
#include "graph/rewriter.hpp"
#include "planner/rewrites/rewrites.hpp"

namespace spotweld::rewrites {

Graph lower(const Graph& source) {
  // Two Gram norms that are added, such as a block's tail and its shortcut, are to become one product.
  const std::vector<int> uses = count_uses(source);
  std::set<const Node*> paired;
  for (NodeId id = 0; id < source.size(); ++id) {
    const Node& node = source[id];
    const auto joins = [&](NodeId arg) {
      return source[arg].op == Op::GramNorm && uses[arg] == 1 && source[arg].shape == node.shape;
    };
    if (uses[id] == 0 || node.op != Op::Add || !std::ranges::all_of(node.args, joins)) continue;
    paired.insert({&source[node.args[0]], &source[node.args[1]]});
  }

  return Rewriter::apply(source, [&](Rewriter& graph, const Node& node) -> Tensor {
    if (is_batch_norm(node.op)) return lower_batch_norm(graph.copy(node));
    if (node.op != Op::GramNorm) return {};
    return paired.contains(&node) ? fold_gram_norm(graph.copy(node)) : lower_gram_norm(graph.copy(node));
  });
}

}  // namespace spotweld::rewrites
