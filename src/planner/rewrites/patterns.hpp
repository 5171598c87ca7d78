// What several rewrites look for, or build.
#pragma once

#include <optional>

#include "graph/ops.hpp"
#include "graph/rewriter.hpp"

namespace spotweld::rewrites {

struct BiasedConv {
  NodeId conv = -1;
  NodeId bias = -1;  ///< Per channel, or -1.
};

/// Matches `conv` or `conv + bias` if the match has just `uses` users, and no other node sees its parts.
inline std::optional<BiasedConv> match_conv(const Rewriter& graph, NodeId id, int uses = 1) {
  const Node& node = graph[id];
  if (graph.uses(id) != uses) return {};
  if (node.op == Op::Conv) return BiasedConv{id};
  if (node.op != Op::Add) return {};
  const NodeId conv = node.args[0];
  const NodeId bias = node.args[1];
  const bool matches = graph[conv].op == Op::Conv && graph.uses(conv) == 1 && graph[conv].shape == node.shape &&
                       graph[conv].dtype == node.dtype && graph[bias].shape == Shape{channels(node.shape)};
  return matches ? std::optional(BiasedConv{conv, bias}) : std::nullopt;
}

/// Whether a contraction has no groups, batches or 8-bit operands, which most rewrites leave alone.
inline bool is_plain(const Rewriter& graph, const Node& contraction) {
  const Term& term = contraction.term();
  return term.groups == 1 && term.batches == 1 && !is_quantized(graph[contraction.args[0]].dtype);
}

/// The term of a plain convolution that has just one.
inline std::optional<Term> only_term(const Rewriter& graph, const Node& node) {
  if (node.op != Op::Conv || node.args.size() != 2 || !is_plain(graph, node)) return {};
  return node.term();
}

/// An add that broadcasts nothing.
inline bool is_residual_add(const Graph& graph, const Node& node) {
  return node.op == Op::Add && graph[node.args[0]].shape == graph[node.args[1]].shape;
}

/// A 1x1 filter without padding, of any stride.
inline bool is_one_by_one(const Window& window) {
  return std::ranges::all_of(window, [](const WindowAxis& w) { return w.size == 1 && w.before + w.after == 0; });
}

/// A filter before its cast to a narrower type. What is computed from that is rounded only once.
inline Tensor master_weights(Tensor w) {
  return w->op == Op::Cast && size_of(w.arg(0)->dtype) > size_of(w->dtype) ? w.arg(0) : w;
}

/// For each node, the calibration of the filter that it is computed from, or null. So a rewrite must have the old
/// filter as the new one's first operand, and may multiply it only with values of the layer's input.
inline std::vector<const Calibration*> find_calibrations(const Graph& graph) {
  std::vector<const Calibration*> found;
  for (const Node& node : graph.nodes()) {
    const bool inherits = !node.is_calibrated() && !node.args.empty() && node.op != Op::Conv;
    found.push_back(inherits ? found[node.args[0]] : std::get_if<Calibration>(&node.attribute));
  }
  return found;
}

/// A filter times a scale for each index of an axis, by default that of its outputs.
inline Tensor scale_filter(Tensor w, Tensor scale, int axis = 0) {
  Shape per_filter(w.rank() - axis, 1);
  per_filter[0] = w->shape[axis];
  return pointwise(Op::Mul, {master_weights(w), reshape(scale, per_filter)}, accumulator(w->dtype));
}

/// Views the operand of a cast instead of its result, so that one kernel does both.
template <class View>
Tensor view_before_cast(Tensor x, View view) {
  return x->op == Op::Cast ? cast(view(x.arg(0)), x->dtype) : view(x);
}

}  // namespace spotweld::rewrites
