#include "planner/rewrites/patterns.hpp"
#include "planner/rewrites/rewrites.hpp"

namespace spotweld::rewrites {
namespace {

Shape padded_image(const Shape& shape) { return with_channels(shape, round_up(channels(shape), kChannelMultiple)); }

Shape padded_filter(const Shape& shape) {
  Shape padded = padded_image(shape);
  padded[0] = round_up(shape[0], kChannelMultiple);
  return padded;
}

/// Adds zeros at the end of each axis, or cuts it short.
Tensor resize(Tensor x, const Shape& shape) {
  return view_before_cast(x, [&](Tensor source) { return gather(source, shape, identity_map(x.rank())); });
}

}  // namespace

Graph pad_channels(const Graph& source, Scope scope) {
  return Rewriter::apply(source, [&](Rewriter& graph, const Node& node) -> Tensor {
    if ((node.op != Op::Conv && node.op != Op::Wgrad) || !scope.covers(graph[node.args[0]].dtype)) return {};
    std::vector<Tensor> args;
    for (const NodeId id : node.args) {
      const bool is_filter = node.op == Op::Conv && args.size() % 2 == 1;
      args.push_back(resize(graph(id), is_filter ? padded_filter(graph[id].shape) : padded_image(graph[id].shape)));
    }
    const Shape shape = node.op == Op::Wgrad ? padded_filter(node.shape) : padded_image(node.shape);
    return resize(args[0].graph->add(node.op, args, shape, node.dtype, node.attribute), node.shape);
  });
}

}  // namespace spotweld::rewrites
