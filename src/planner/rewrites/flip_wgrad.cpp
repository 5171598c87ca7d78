#include "planner/rewrites/patterns.hpp"
#include "planner/rewrites/rewrites.hpp"

namespace spotweld::rewrites {

Graph flip_wgrad(const Graph& source, Scope scope) {
  return Rewriter::apply(source, [&](Rewriter& graph, const Node& node) -> Tensor {
    if (node.op != Op::Wgrad || !node.term().window.empty() || !is_plain(graph, node)) return {};
    const bool tf32 = node.term().tf32;
    const Tensor x = graph(node.args[0]);
    const int64_t count = rows(x->shape);
    const int64_t filters = node.shape[0];
    // The result's tiles fill the chip, and both operands are smaller than it.
    constexpr int64_t kLarge = 1 << 20;
    const bool pays = elements(node.shape) >= kLarge && count <= std::min(filters, channels(x->shape));
    if (!scope.forced && !(pays && scope.covers(x->dtype, tf32))) return {};

    const Tensor columns = transpose(reshape(graph(node.args[1]), {count, filters}), {1, 0});
    return x.graph->add(Op::Conv,
                        {reshape(columns, with_channels(node.shape, count)), reshape(x, {count, channels(x->shape)})},
                        node.shape, node.dtype, std::vector{Term{.transposed = true, .tf32 = tf32}});
  });
}

}  // namespace spotweld::rewrites
