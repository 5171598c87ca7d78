// A convolution is linear, so the upsampled channels of its input can be taken apart from the others, and convolved
// while they are still small.
#include "graph/slicing.hpp"
#include "planner/rewrites/patterns.hpp"
#include "planner/rewrites/rewrites.hpp"

namespace spotweld::rewrites {
namespace {

/// An upsampling, or a concatenation's channels with one as the first or the last piece.
std::optional<NodeId> find_upsampling(const Graph& graph, NodeId id) {
  const Node& node = graph[id];
  const auto candidates = joins_channels(node) ? std::array{node.args.front(), node.args.back()} : std::array{id, id};
  for (const NodeId candidate : candidates) {
    if (!repeats_pixels(graph[candidate])) continue;
    const Node& small = graph[graph[candidate].args[0]];
    const bool is_exact = rows(small.shape) * taps(graph[candidate].as<Window>()) == rows(node.shape);
    if (is_exact && small.dtype == node.dtype) return candidate;
  }
  return {};
}

bool can_fold(const Graph& graph, const Node& node) {
  if (node.op != Op::Conv || node.args.size() != 2 || is_quantized(graph[node.args[0]].dtype)) return false;
  const Term& term = node.term();
  const auto is_simple = [](const WindowAxis& w) {
    return w.stride == 1 && w.dilation == 1 && std::max(w.before, w.after) < w.size;
  };
  return term == Term{.window = term.window, .tf32 = term.tf32} && std::ranges::all_of(term.window, is_simple);
}

/// A 3x3 behind a doubling takes 4/9 of the products. With other channels beside it, its sums go through memory.
bool pays(const Graph& graph, const Node& conv, const Node& upsampling, Scope scope) {
  const Window& window = conv.term().window;
  if (window.empty() || scope.forced) return true;
  const bool is_alone = &graph[conv.args[0]] == &upsampling;
  return scope.covers(conv.dtype, conv.term().tf32) && taps(upsampling.as<Window>()) <= 1 << window.size() &&
         (is_alone || channels(upsampling.shape) >= channels(conv.shape));
}

/// The convolution of x's upsampling, as a transposed one of x. The taps that meet the same pixel are summed.
Tensor transposed(Tensor x, const Window& factors, Tensor w, const Window& window, const Shape& shape, bool tf32) {
  Window sums(window.size());
  Window wide(window.size());
  IndexMap turned = identity_map(w.rank());
  Shape swapped = w->shape;
  std::swap(turned.front(), turned.back());
  std::swap(swapped.front(), swapped.back());
  for (int axis = 0; axis < length(window); ++axis) {
    const auto [size, stride, dilation, before, after] = window[axis];
    const int64_t factor = factors[axis].size;
    turned[axis + 1].steps[axis + 1] = -1;
    swapped[axis + 1] = size + factor - 1;
    turned[axis + 1].offset = size + factor - 2;
    sums[axis] = {.size = factor, .before = factor - 1, .after = factor - 1};
    wide[axis] = {.size = size + factor - 1, .stride = factor, .before = size - 1 - before, .after = size - 1 - after};
  }
  // Wide, or backward would round each tap's gradient before it adds them up.
  const Tensor filter = sum_pool(retype(master_weights(w), accumulator(w->dtype)), sums);
  return dgrad(x, cast(gather(filter, swapped, turned), w->dtype), wide, shape, 1, tf32);
}

}  // namespace

Graph fold_upsampling(const Graph& source, Scope scope) {
  // It helps only if the upsampled tensor then has no user left.
  const std::vector<int> uses = count_uses(source);
  std::map<NodeId, int> folds;
  for (NodeId id = 0; id < source.size(); ++id) {
    const Node& node = source[id];
    const auto upsampling =
        uses[id] > 0 && can_fold(source, node) ? find_upsampling(source, node.args[0]) : std::nullopt;
    if (!upsampling || (*upsampling != node.args[0] && uses[*upsampling] > 1)) continue;
    folds[node.args[0]] += pays(source, node, source[*upsampling], scope) ? 1 : 0;
  }

  return Rewriter::apply(source, [&](Rewriter& graph, const Node& node) -> Tensor {
    if (!can_fold(source, node) || folds[node.args[0]] != uses[node.args[0]]) return {};
    const Node& upsampling = graph[find_upsampling(source, node.args[0]).value_or(0)];
    const Tensor small = graph(upsampling.args[0]);
    const auto& factors = upsampling.as<Window>();
    const Window& window = node.term().window;
    const bool tf32 = node.term().tf32;
    const auto weights = [&](int64_t begin, int64_t count) {
      return view_before_cast(graph(node.args[1]),
                              [&](Tensor w) { return slice(w, w.rank() - 1, begin, begin + count); });
    };

    const Node& input = graph[node.args[0]];
    const int64_t own = channels(small->shape);
    const int64_t others = channels(input.shape) - own;
    const bool is_first = others == 0 || &graph[input.args[0]] == &upsampling;
    const Tensor w = weights(is_first ? 0 : others, own);
    const Tensor y = window.empty() ? small.graph->add(Op::SumPoolGrad, {conv(small, w, {}, 1, tf32)}, node.shape,
                                                       node.dtype, factors)
                                    : transposed(small, factors, w, window, node.shape, tf32);
    if (others == 0) return y;
    std::vector<Tensor> rest;
    for (const NodeId arg : input.args) {
      if (&graph[arg] != &upsampling) rest.push_back(graph(arg));
    }
    return y + conv(concat(rest, y.rank() - 1), weights(is_first ? own : 0, others), window, 1, tf32);
  });
}

}  // namespace spotweld::rewrites
