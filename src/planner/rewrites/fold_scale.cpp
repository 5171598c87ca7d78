#include "planner/rewrites/patterns.hpp"
#include "planner/rewrites/rewrites.hpp"

namespace spotweld::rewrites {

Graph fold_scale(const Graph& source, Scope scope) {
  return Rewriter::apply(source, [&](Rewriter& graph, const Node& node) -> Tensor {
    if (node.op != Op::Fma) return {};
    const auto match = match_conv(graph, node.args[0]);
    const auto term = match ? only_term(graph, graph[match->conv]) : std::nullopt;
    const Tensor scale = graph(node.args[1]);
    if (!match || !term || scale->shape != Shape{channels(graph[match->conv].shape)}) return {};

    const Tensor x = graph(match->conv).arg(0);
    const Tensor w = graph(match->conv).arg(1);
    if (w->dtype == DType::Float16) return {};  // Its range is too small: see balance_scale.
    // Weights that need no cast would be copied for it, which only a larger result repays.
    const bool copies_more = w->op != Op::Cast && elements(w->shape) > elements(node.shape);
    if (copies_more && !scope.target.tensor_core_types.empty() && !scope.forced) return {};
    const Tensor folded = cast(scale_filter(w, scale, term->transposed ? w.rank() - 1 : 0), w->dtype);
    const Tensor product = term->transposed ? dgrad(x, folded, term->window, graph[match->conv].shape, 1, term->tf32)
                                            : conv(x, folded, term->window, 1, term->tf32);
    Tensor shift = graph(node.args[2]);
    if (match->bias >= 0) shift = graph(match->bias) * scale + shift;
    return pointwise(Op::Add, {product, shift}, node.dtype);
  });
}

}  // namespace spotweld::rewrites
