#include "graph/gram.hpp"

#include <set>

#include "planner/rewrites/patterns.hpp"
#include "planner/rewrites/rewrites.hpp"

namespace spotweld::rewrites {
namespace {

/// Which nodes come from a training norm, through ops that keep a channel's mean near its spread. Gram's sums are
/// not centred, so they would cancel on raw data.
std::vector<bool> find_normalized(const Graph& graph) {
  constexpr std::array kGentle{Op::Relu, Op::Add, Op::Cast, Op::Copy, Op::MaxPool, Op::Reshape};
  std::vector<bool> normalized(graph.size());
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    const bool averages = node.op == Op::Div && graph[node.args[0]].op == Op::SumPool;
    normalized[id] = is_batch_norm(node.op) || (averages && normalized[graph[node.args[0]].args[0]]) ||
                     (contains(kGentle, node.op) &&
                      std::ranges::all_of(node.args, [&](NodeId arg) -> bool { return normalized[arg]; }));
  }
  return normalized;
}

/// The time that the rewrite saves in a training step, in microseconds.
double gain(const Rates& rates, const Node& conv, int64_t input_channels, bool strided) {
  constexpr double kSmallKernelsUs = 30;
  const auto pixels = static_cast<double>(rows(conv.shape));
  const double size = size_of(conv.dtype);  // TF32 also multiplies half as fast.
  const auto wide = static_cast<double>(channels(conv.shape));
  const auto narrow = static_cast<double>(input_channels);
  // Six passes over the wide tensor go. Two over the narrow one come, or four if it is first subsampled.
  const double bytes = size * pixels * (6 * wide - (strided ? 4 : 2) * narrow);
  return bytes / rates.bytes - 3 * size * pixels * narrow * narrow / rates.tensor_flops -
         4 * wide * narrow * narrow / rates.float_flops - kSmallKernelsUs;
}

Tensor subsample(Tensor x, const Window& window, const Shape& result) {
  if (!is_strided(window)) return x;
  IndexMap map = identity_map(x.rank());
  for (int axis = 0; axis < length(window); ++axis) map[axis + 1].steps[axis + 1] = window[axis].stride;
  return pointwise(Op::Copy, {gather(x, with_channels(result, channels(x->shape)), map)});
}

}  // namespace

Graph gram(const Graph& source, Scope scope) {
  const std::vector<bool> normalized = find_normalized(source);
  const std::vector<int> uses = count_uses(source);
  std::set<NodeId> before_norm;
  for (NodeId id = 0; id < source.size(); ++id) {
    if (uses[id] > 0 && source[id].op == Op::BatchNorm) before_norm.insert(source[id].args[0]);
  }

  return Rewriter::apply(source, [&](Rewriter& graph, const Node& node) -> Tensor {
    const bool is_variance = node.op == Op::Second && graph[node.args[0]].op == Op::Moments;
    if (!is_variance && node.op != Op::Moments && node.op != Op::BatchNorm) return {};
    const NodeId product = is_variance ? graph[node.args[0]].args[0] : node.args[0];
    const auto match = match_conv(graph, product, 2);  // The norm and its moments.
    if (!match || !before_norm.contains(product)) return {};
    const Node& conv = graph[match->conv];
    const auto term = only_term(graph, conv);
    if (!term || term->transposed || !is_one_by_one(term->window) || !scope.covers(conv.dtype, term->tf32)) return {};
    const Tensor x = graph(conv.args[0]);
    const int64_t multiple = scope.target.channel_multiple(conv.dtype);
    const auto pays = [&] {
      return normalized[conv.args[0]] && channels(x->shape) % multiple == 0 && channels(conv.shape) % multiple == 0 &&
             gain(scope.target.rates, conv, channels(x->shape), is_strided(term->window)) > 0;
    };
    if (!scope.forced && !pays()) return {};

    const Tensor a = subsample(x, term->window, conv.shape);
    const Tensor w = graph(conv.args[1]);
    // The norm cancels the convolution's bias, which therefore shows in the mean alone.
    if (node.op == Op::BatchNorm)
      return gram_norm(a, w, graph(node.args[1]), graph(node.args[2]), node.number(), term->tf32);
    const Moments moments = gram_moments(a, w, term->tf32);
    if (is_variance) return moments.variance;
    return match->bias < 0 ? moments.mean : retype(moments.mean + graph(match->bias), node.dtype);
  });
}

}  // namespace spotweld::rewrites
