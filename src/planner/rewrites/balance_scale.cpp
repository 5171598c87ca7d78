#include <set>

#include "graph/balance.hpp"
#include "planner/rewrites/patterns.hpp"
#include "planner/rewrites/rewrites.hpp"

namespace spotweld::rewrites {
namespace {

struct ScaledConv {
  Tensor x;
  Window window;
  Balance::Filter filter;
  Tensor shift;
};

/// Matches a frozen norm behind an fp16 convolution, if nothing else sees either.
std::optional<ScaledConv> match_scaled(const Rewriter& graph, NodeId id) {
  const Node& node = graph[id];
  if (node.op != Op::Fma || graph.uses(id) != 1) return {};
  const auto match = match_conv(graph, node.args[0]);
  const auto term = match ? only_term(graph, graph[match->conv]) : std::nullopt;
  if (!match || !term || term->transposed || graph[match->conv].dtype != DType::Float16) return {};
  const Tensor conv = graph(match->conv);
  const Tensor scale = graph(node.args[1]);
  const Tensor shift = graph(node.args[2]);
  if (conv->shape != node.shape || scale->shape != Shape{channels(node.shape)} || shift->shape != scale->shape)
    return {};
  return ScaledConv{conv.arg(0),
                    term->window,
                    {scale_filter(conv.arg(1), scale)},
                    match->bias < 0 ? shift : pointwise(Op::Fma, {graph(match->bias), scale, shift}, DType::Float32)};
}

/// Two that are added become one contraction.
Tensor join_scaled(const Rewriter& graph, const Node& add) {
  const auto a = match_scaled(graph, add.args[0]);
  const auto b = match_scaled(graph, add.args[1]);
  if (!a || !b || graph[add.args[0]].shape != graph[add.args[1]].shape || add.dtype == DType::Float64) return {};
  const Balance balance({a->filter, b->filter}, DType::Float16);
  return balance.sum(
      {conv(a->x, balance.operand(a->filter), a->window), conv(b->x, balance.operand(b->filter), b->window)},
      pointwise(Op::Add, {a->shift, b->shift}, DType::Float32), add.dtype);
}

/// Where a norm's gradient has another user, such as a residual branch, its product with the scale would be a second
/// tensor in memory. So the scale moves to the dgrad's filter, and behind the wgrad.
Tensor move_scale(const Rewriter& graph, const Node& node, const std::set<NodeId>& scales) {
  const auto term = only_term(graph, node);
  if (node.op == Op::Wgrad ? !is_plain(graph, node) : !term || !term->transposed) return {};
  const Node& operand = graph[node.args[term ? 0 : 1]];
  const Node& product = operand.op == Op::Copy ? graph[operand.args[0]] : operand;
  if (operand.dtype != DType::Float16 || product.op != Op::Mul || !scales.contains(product.args[1])) return {};
  const Tensor g = graph(product.args[0]);
  const Tensor scale = graph(product.args[1]);
  if (g->dtype != DType::Float16 || g->shape != operand.shape || graph.uses(product.args[0]) == 1) return {};
  if (scale->shape != Shape{channels(g->shape)}) return {};

  if (!term) return scale_filter(wgrad(graph(node.args[0]), g, node.term().window, node.shape), scale);
  const Tensor w = graph(node.args[1]);
  const Balance::Filter filter{scale_filter(w, scale), w.rank() - 1};
  const Balance balance({filter}, DType::Float16);
  return balance.sum({dgrad(g, balance.operand(filter), term->window, node.shape)}, {}, node.dtype);
}

}  // namespace

Graph balance_scale(const Graph& source, Scope /*scope*/) {
  std::set<NodeId> scales;
  for (NodeId id = 0; id < source.size(); ++id) {
    if (source[id].op == Op::Fma) scales.insert(source[id].args[1]);
  }
  const std::vector<const Calibration*> calibrations = find_calibrations(source);
  return Rewriter::apply(source, [&](Rewriter& graph, const Node& node) -> Tensor {
    if (node.op == Op::Conv && calibrations[node.args[1]] != nullptr) return {};  // Its limit is the scaled input's.
    return node.op == Op::Add ? join_scaled(graph, node) : move_scale(graph, node, scales);
  });
}

}  // namespace spotweld::rewrites
