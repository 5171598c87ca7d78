#include "planner/rewrites/patterns.hpp"
#include "planner/rewrites/rewrites.hpp"

namespace spotweld::rewrites {

Graph swap_filters(const Graph& source, Scope scope) {
  return Rewriter::apply(source, [&](Rewriter& graph, const Node& node) -> Tensor {
    if (node.op != Op::Conv || node.args.size() != 2) return {};
    Term term = node.as<std::vector<Term>>()[0];
    const Tensor x = graph(node.args[0]);
    if (!term.transposed || term.groups > 1 || !is_quantized(x->dtype) || !scope.covers(x->dtype)) return {};

    // Weights that already lie this way make a dense view, which is not copied.
    const auto swap = [&](Tensor w) {
      Axes axes = AxisRange{0, w.rank()}.axes();
      std::swap(axes.front(), axes.back());
      if (term.swapped) return transpose(w, axes);
      const Shape stack{term.batches, channels(x->shape), channels(node.shape)};
      return reshape(transpose(reshape(w, stack), {0, 2, 1}), {stack[0] * stack[2], stack[1]});
    };
    // A matrix that is transposed twice is a plain one.
    term.transposed = term.swapped = !term.window.empty();
    const Tensor w = view_before_cast(graph(node.args[1]), swap);
    return x.graph->add(Op::Conv, {x, w}, node.shape, node.dtype, std::vector{term});
  });
}

}  // namespace spotweld::rewrites
