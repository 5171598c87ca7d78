#include "graph/gram.hpp"

#include <map>

#include "planner/rewrites/patterns.hpp"
#include "planner/rewrites/rewrites.hpp"

namespace spotweld::rewrites {
namespace {

/// Its backward needs its operand, where a ReLU's gets by with a bit.
bool is_smooth_activation(Op op) {
  return contains(std::array{Op::Silu, Op::Hardswish, Op::Gelu, Op::GeluTanh, Op::Mish}, op);
}
bool is_activation(Op op) { return op == Op::Relu || is_smooth_activation(op); }

bool is_depthwise(const Graph& graph, const Node& node) {
  return node.op == Op::Conv && node.term().groups == channels(node.shape) &&
         channels(graph[node.args[0]].shape) == channels(node.shape);
}

/// Which nodes come from a training norm, through ops that keep a channel's mean near its spread. Gram's sums are
/// not centred, so they would cancel on raw data.
std::vector<bool> find_normalized(const Graph& graph) {
  constexpr std::array kGentle{Op::Add, Op::Cast, Op::Copy, Op::MaxPool, Op::Reshape};
  std::vector<bool> normalized(graph.size());
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    const bool averages = node.op == Op::Div && graph[node.args[0]].op == Op::SumPool;
    normalized[id] = is_batch_norm(node.op) || (averages && normalized[graph[node.args[0]].args[0]]) ||
                     ((contains(kGentle, node.op) || is_activation(node.op)) &&
                      std::ranges::all_of(node.args, [&](NodeId arg) -> bool { return normalized[arg]; }));
  }
  return normalized;
}

/// Over the convolution's result, the passes that the rewrite spares; over its input, those that it adds.
struct Passes {
  int wide = 6;
  int narrow = 2;
};

/// The time that the rewrite saves in a training step, in microseconds.
double gain(const Rates& rates, const Node& conv, int64_t input_channels, Passes passes) {
  constexpr double kSmallKernelsUs = 30;
  const auto pixels = static_cast<double>(rows(conv.shape));
  const double size = size_of(conv.dtype);  // TF32 also multiplies half as fast.
  const auto wide = static_cast<double>(channels(conv.shape));
  const auto narrow = static_cast<double>(input_channels);
  const double bytes = size * pixels * (passes.wide * wide - passes.narrow * narrow);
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
  const std::vector<const Calibration*> calibrations = find_calibrations(source);
  const std::vector<int> uses = count_uses(source);
  std::map<NodeId, Passes> before_norm;
  std::vector<bool> before_depthwise(source.size());
  for (NodeId id = 0; id < source.size(); ++id) {
    const Node& node = source[id];
    if (uses[id] > 0 && node.op == Op::BatchNorm) before_norm.try_emplace(node.args[0]);
    if (uses[id] > 0 && is_depthwise(source, node)) before_depthwise[node.args[0]] = uses[node.args[0]] == 1;
    if (uses[id] > 0 && is_smooth_activation(node.op) && source[node.args[0]].op == Op::BatchNorm)
      before_norm[source[node.args[0]].args[0]].wide = 4;
  }

  return Rewriter::apply(source, [&](Rewriter& graph, const Node& node) -> Tensor {
    // Backward needs the norm's result in memory. The activation's need not be there too, if it becomes a prologue.
    if (is_smooth_activation(node.op) && before_depthwise[graph.current()] && graph(node.args[0])->op == Op::GramNorm)
      return pointwise(node.op, {stored(graph(node.args[0]))}, node.dtype);
    const bool is_variance = node.op == Op::Second && graph[node.args[0]].op == Op::Moments;
    if (!is_variance && node.op != Op::Moments && node.op != Op::BatchNorm) return {};
    const NodeId product = is_variance ? graph[node.args[0]].args[0] : node.args[0];
    const auto match = match_conv(graph, product, 2);  // The norm and its moments.
    if (!match || !before_norm.contains(product)) return {};
    const Node& conv = graph[match->conv];
    const auto term = only_term(graph, conv);
    if (!term || term->transposed || !is_one_by_one(term->window) || !scope.covers(conv.dtype, term->tf32)) return {};
    if (calibrations[conv.args[1]] != nullptr) return {};  // The covariance would be clipped as the input is.
    const Tensor x = graph(conv.args[0]);
    const int64_t multiple = scope.target.channel_multiple(conv.dtype);
    const auto pays = [&] {
      // A strided input is first subsampled. Another may lose its prologue.
      const Node& input = graph[conv.args[0]];
      Passes passes = before_norm.at(product);
      if (is_strided(term->window) ||
          (is_activation(input.op) && is_batch_norm(graph[input.args[0]].op) && uses[conv.args[0]] == 1))
        passes.narrow = 4;
      return normalized[conv.args[0]] && channels(x->shape) % multiple == 0 && channels(conv.shape) % multiple == 0 &&
             gain(scope.target.rates, conv, channels(x->shape), passes) > 0;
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
