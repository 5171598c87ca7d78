// A frozen norm that is written as arithmetic on fp32 vectors promotes a 16-bit tensor, and all that follows it.
#include "planner/rewrites/patterns.hpp"
#include "planner/rewrites/rewrites.hpp"

namespace spotweld::rewrites {
namespace {

bool is_frozen_norm(const Graph& graph, const Node& node) {
  return node.op == Op::Fma && graph[node.args[0]].shape == node.shape && graph[node.args[1]].shape.size() == 1 &&
         graph[node.args[2]].shape.size() == 1;
}

/// With the selections and comparisons that some are made of.
bool is_activation(const Node& node) {
  constexpr std::array kOps{Op::Relu,     Op::LeakyRelu, Op::Elu,       Op::Silu,        Op::Gelu,
                            Op::GeluTanh, Op::Hardswish, Op::Softplus,  Op::Mish,        Op::Sigmoid,
                            Op::Tanh,     Op::Select,    Op::LessEqual, Op::GreaterEqual};
  return contains(kOps, node.op);
}

struct Activation {
  std::optional<DType> origin;  ///< The 16-bit type from which a frozen norm has promoted it.
  bool is_rounded = false;      ///< A user rounds it to that type anyway.
  bool stays_wide = false;
  bool is_pooled = false;

  [[nodiscard]] bool is_narrow() const { return origin && is_rounded && !stays_wide; }
};

std::vector<Activation> find_activations(const Graph& graph) {
  std::vector<Activation> all(graph.size());
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    if (node.dtype != DType::Float32) continue;
    if (is_frozen_norm(graph, node)) {
      const DType operand = graph[node.args[0]].dtype;
      all[id].origin = is_half(operand) ? operand : all[node.args[0]].origin;
    } else if (is_activation(node) || is_residual_add(graph, node) || is_view(node.op) || node.op == Op::MaxPool) {
      for (const NodeId arg : node.args) all[id].origin = all[id].origin ? all[id].origin : all[arg].origin;
    }
    all[id].stays_wide = node.op == Op::MaxPool;
  }

  for (const Output& output : graph.outputs()) all[output.value].stays_wide = true;
  const std::vector<int> uses = count_uses(graph);
  for (NodeId id = graph.size() - 1; id >= 0; --id) {
    const Node& node = graph[id];
    if (uses[id] == 0 || node.op == Op::Gradient) continue;
    for (const NodeId arg : node.args) {
      Activation& operand = all[arg];
      operand.is_pooled |=
          node.op == Op::MaxPool || node.op == Op::SumPool || (is_activation(node) && all[id].is_pooled);
      if (node.op == Op::Cast ? operand.origin == node.dtype : all[id].is_narrow() && node.op != Op::Fma) {
        operand.is_rounded = true;
      } else if (!is_residual_add(graph, node) && node.dtype != DType::Bool) {
        operand.stays_wide = true;
      }
    }
  }
  return all;
}

}  // namespace

Graph narrow_norms(const Graph& source, Scope /*scope*/) {
  const std::vector<Activation> activations = find_activations(source);
  std::map<NodeId, Tensor> narrowed;

  return Rewriter::apply(source, [&](Rewriter& graph, const Node& node) -> Tensor {
    const NodeId id = graph.current();
    const Activation& own = activations[id];
    const auto is_narrowed = [&](NodeId arg) { return narrowed.contains(arg); };
    if (!own.origin && std::ranges::none_of(node.args, is_narrowed)) return {};
    std::vector<Tensor> args;
    for (const NodeId arg : node.args) args.push_back(is_narrowed(arg) ? narrowed[arg] : graph(arg));

    if (node.op == Op::Cast) return cast(args[0], node.dtype);
    if (own.is_narrow() && (is_pointwise(node.op) || is_narrowed(node.args[0]))) {
      const DType dtype = is_view(node.op) ? args[0]->dtype : own.origin.value_or(node.dtype);
      narrowed[id] = args[0].graph->add(node.op, args, node.shape, dtype, node.attribute);
      return retype(narrowed[id], node.dtype);
    }
    // A pooling reads from memory, and the norm's operand is half the size of its result.
    if (node.op == Op::Fma && own.origin && own.is_pooled && is_half(args[0]->dtype)) args[0] = stored(args[0]);
    return is_pointwise(node.op) ? pointwise(node.op, args, node.dtype) : Tensor{};
  });
}

}  // namespace spotweld::rewrites
