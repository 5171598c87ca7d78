#include "planner/rewrites/patterns.hpp"
#include "planner/rewrites/rewrites.hpp"

namespace spotweld::rewrites {

Graph compact_dgrad(const Graph& source, Scope /*scope*/) {
  return Rewriter::apply(source, [](Rewriter& graph, const Node& node) -> Tensor {
    const auto term = only_term(graph, node);
    if (!term || !term->transposed || !is_one_by_one(term->window) || !is_strided(term->window)) return {};
    const Tensor dy = graph(node.args[0]);
    IndexMap spread = identity_map(dy.rank());
    for (int axis = 0; axis < length(term->window); ++axis) spread[axis + 1].divisor = term->window[axis].stride;
    const Shape compact = with_channels(dy->shape, channels(node.shape));
    return gather(dgrad(dy, graph(node.args[1]), {}, compact, 1, term->tf32), node.shape, spread);
  });
}

}  // namespace spotweld::rewrites
