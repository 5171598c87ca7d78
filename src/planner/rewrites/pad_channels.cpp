#include "planner/rewrites/patterns.hpp"
#include "planner/rewrites/rewrites.hpp"

namespace spotweld::rewrites {
namespace {

Shape padded_image(const Shape& shape, int64_t multiple) {
  return with_channels(shape, round_up(channels(shape), multiple));
}

Shape padded_filter(const Shape& shape, int64_t multiple) {
  Shape padded = padded_image(shape, multiple);
  padded[0] = round_up(shape[0], multiple);
  return padded;
}

/// Adds zeros at the end of each axis, or cuts it short.
Tensor resize(Tensor x, const Shape& shape) {
  return view_before_cast(x, [&](Tensor source) { return gather(source, shape, identity_map(x.rank())); });
}

Tensor pad_filter(Tensor w, int64_t batches, int64_t multiple) {
  if (batches == 1) return resize(w, padded_filter(w->shape, multiple));
  const Shape each{w->shape[0] / batches, w->shape[1]};
  const Shape padded = padded_filter(each, multiple);
  return reshape(resize(reshape(w, {batches, each[0], each[1]}), {batches, padded[0], padded[1]}),
                 {batches * padded[0], padded[1]});
}

/// Its filters may be of any number, and so few outputs are better stored one by one than cut out of a padded result.
bool is_narrow_forward(const Node& node) {
  constexpr int64_t kNarrow = 16;
  const auto is_forward = [](const Term& term) { return !term.transposed && term.batches == 1; };
  return node.op == Op::Conv && channels(node.shape) < kNarrow &&
         std::ranges::all_of(node.as<std::vector<Term>>(), is_forward);
}

}  // namespace

Graph pad_channels(const Graph& source, Scope scope) {
  std::set<NodeId> before_pointwise;
  for (NodeId id = 0; id < source.size(); ++id) {
    for (const NodeId arg : source[id].args) {
      if (is_pointwise(source[id].op) && source[arg].op == Op::Conv) before_pointwise.insert(arg);
    }
  }

  return Rewriter::apply(source, [&](Rewriter& graph, const Node& node) -> Tensor {
    if (node.op != Op::Conv && node.op != Op::Wgrad) return {};
    const Term& term = node.term();
    if (term.groups > 1 || !scope.covers(graph[node.args[0]].dtype, term.tf32)) return {};
    const int64_t multiple = scope.target.channel_multiple(graph[node.args[0]].dtype);
    if (is_narrow_forward(node)) {
      std::vector<Tensor> args;
      for (const NodeId id : node.args) args.push_back(resize(graph(id), padded_image(graph[id].shape, multiple)));
      return args[0].graph->add(node.op, args, node.shape, node.dtype, node.attribute);
    }
    std::vector<Tensor> args;
    for (const NodeId id : node.args) {
      const bool is_filter = node.op == Op::Conv && args.size() % 2 == 1;
      args.push_back(is_filter ? pad_filter(graph(id), term.batches, multiple)
                               : resize(graph(id), padded_image(graph[id].shape, multiple)));
    }
    const Shape shape = node.op == Op::Wgrad ? padded_filter(node.shape, multiple) : padded_image(node.shape, multiple);
    // Cutting the padding off stores the sums. An epilogue must still see them unrounded, as it does elsewhere.
    const bool widens = shape != node.shape && is_half(node.dtype) && before_pointwise.contains(graph.current());
    const Tensor padded =
        args[0].graph->add(node.op, args, shape, widens ? DType::Float32 : node.dtype, node.attribute);
    return retype(resize(padded, node.shape), node.dtype);
  });
}

}  // namespace spotweld::rewrites
