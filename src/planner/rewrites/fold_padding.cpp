#include "planner/rewrites/patterns.hpp"
#include "planner/rewrites/rewrites.hpp"

namespace spotweld::rewrites {
namespace {

/// The window that pads as much more as a gather does, if that is all that the gather does.
std::optional<Window> with_padding(Window window, const Node& gather, const Shape& source) {
  if (window.empty() || source.size() != gather.shape.size()) return {};
  IndexMap map = identity_map(length(source));
  for (int axis = 0; axis < length(window); ++axis) {
    const int64_t offset = map[axis + 1].offset = gather.as<IndexMap>()[axis + 1].offset;
    const int64_t after = gather.shape[axis + 1] - source[axis + 1] + offset;
    WindowAxis& w = window[axis];
    w.before -= offset;
    w.after += after;
    // More than that may be too much for TMA.
    if (offset > 0 || after < 0 || std::max(w.before, w.after) >= w.span()) return {};
  }
  const bool only_pads =
      map == gather.as<IndexMap>() && source[0] == gather.shape[0] && channels(source) == channels(gather.shape);
  return only_pads ? std::optional(window) : std::nullopt;
}

}  // namespace

Graph fold_padding(const Graph& source, Scope /*scope*/) {
  return Rewriter::apply(source, [](Rewriter& graph, const Node& node) -> Tensor {
    if (node.op != Op::Conv || node.args.size() != 2 || is_quantized(graph[node.args[0]].dtype)) return {};
    const Term& term = node.term();
    if (term.transposed) return {};
    // Zero is zero in every type, so the casts between the two can go first.
    std::vector<const Node*> casts;
    NodeId id = node.args[0];
    for (; (graph[id].op == Op::Cast || graph[id].op == Op::Copy) && graph.uses(id) == 1; id = graph[id].args[0])
      casts.insert(casts.begin(), &graph[id]);
    if (graph[id].op != Op::Gather || graph.uses(id) > 1) return {};
    Tensor x = graph(graph[id].args[0]);
    const auto window = with_padding(term.window, graph[id], x->shape);
    if (!window) return {};
    for (const Node* cast : casts) x = pointwise(cast->op, {x}, cast->dtype);
    return conv(x, graph(node.args[1]), *window, term.groups, term.tf32);
  });
}

}  // namespace spotweld::rewrites
