// It runs late, so norms are already folded into the filters, and products joined.
#include <numeric>

#include "graph/balance.hpp"
#include "planner/rewrites/patterns.hpp"
#include "planner/rewrites/rewrites.hpp"

namespace spotweld::rewrites {
namespace {

bool only_retypes(const Graph& graph, const Node& node) {
  const auto is_wide = [](DType dtype) { return is_float(dtype) && !is_fp8(dtype); };
  return (node.op == Op::Cast || node.op == Op::Copy) && is_wide(node.dtype) && is_wide(graph[node.args[0]].dtype);
}

/// Whether a node had better run on 8-bit operands than be rounded itself. Both give the same values.
bool passes_on(const Graph& graph, const Node& node) {
  if (is_view(node.op)) {
    // An input takes a kernel to round it, which can read through the views.
    NodeId id = node.args[0];
    while (is_view(graph[id].op)) id = graph[id].args[0];
    return !graph[id].args.empty();
  }
  const bool follows_pooling = node.op == Op::Relu && graph[node.args[0]].op == Op::MaxPool;
  return node.op == Op::Concat || node.op == Op::MaxPool || follows_pooling || only_retypes(graph, node);
}

Tensor times(Tensor x, double factor, DType dtype) {
  return pointwise(Op::Mul, {x, x.graph->constant(factor)}, accumulator(dtype));
}

class Quantizer {
 public:
  Quantizer(const Graph& source, Scope scope) : source_(source), calibrations_(find_calibrations(source)) {
    // A graph has one 8-bit type, its first. The CPU takes any, and a GPU those that its tensor cores do.
    for (const Calibration*& calibration : calibrations_) {
      if (calibration == nullptr) continue;
      if (!is_quantized(dtype_)) dtype_ = calibration->dtype;
      const bool has_kernel = scope.target.tensor_core_types.empty() || scope.covers(dtype_);
      if (calibration->dtype != dtype_ || !has_kernel) calibration = nullptr;
    }
    mark();
    // A piece of a concatenation has the limit of the whole, which may leave it few of int8's levels, or put it below
    // FP8's normal numbers.
    const double max_coarsening = dtype_ == DType::Int8 ? 4 : 256;
    for (const auto& [x, calibration] : inputs_) {
      if (values_[root(x)].limit > max_coarsening * calibration->limit) apart_.insert(calibration);
    }
    if (!apart_.empty()) mark();
  }

  Tensor replace(Rewriter& graph, const Node& node) {
    Tensor wide;
    if (node.is_calibrated()) {
      wide = graph(node.args[0]);
    } else if (node.op == Op::Conv) {
      wide = contract(graph, node);
    } else if (is_residual_add(source_, node)) {
      wide = pointwise(Op::Add, {summand(graph, node.args[0]), summand(graph, node.args[1])}, node.dtype);
    } else {
      wide = graph.copy(node);
    }
    const NodeId id = graph.current();
    if (values_[id].is_narrow) values_[id].narrow = narrowed(graph, id, wide);
    return wide;
  }

 private:
  struct Value {
    // How its users read it.
    bool is_narrow = false;
    bool is_wide = false;
    bool is_operand = false;  ///< All of it is an 8-bit product's input, so all of it is within the limit.
    bool is_summand = false;
    // Values that pass into each other share a scale. They form a tree, whose root has their limit.
    NodeId group = 0;
    double limit = 0;
    Tensor narrow;
  };

  /// Of a convolution's term, if that is to run in 8 bits.
  [[nodiscard]] const Calibration* calibration_of(const Node& conv, int index) const {
    const auto& terms = conv.as<std::vector<Term>>();
    const Node& x = source_[conv.args[2 * index]];
    const bool is_shallow = taps(terms[index].window) * channels(x.shape) * length(terms) < kInt32Overflows;
    const bool suits = is_shallow && terms[index].groups == 1 && terms[index].batches == 1 && !is_quantized(x.dtype);
    return suits ? calibrations_[conv.args[2 * index + 1]] : nullptr;
  }

  void mark() {
    values_.assign(source_.size(), {});
    for (NodeId id = 0; id < source_.size(); ++id) values_[id].group = id;
    for (const NodeId input : source_.inputs()) values_[input].is_wide = true;
    for (const Output& output : source_.outputs()) values_[output.value].is_wide = true;
    const std::vector<int> uses = count_uses(source_);
    for (NodeId id = source_.size() - 1; id >= 0; --id) {
      if (uses[id] > 0) mark_operands(id);
    }
  }

  /// All the node's users have been here.
  void mark_operands(NodeId id) {
    const Node& node = source_[id];
    Value& own = values_[id];
    own.is_wide |= own.is_summand && !own.is_operand;
    for (int i = 0; i < length(node.args); ++i) {
      Value& operand = values_[node.args[i]];
      const Calibration* calibration = node.op == Op::Conv && i % 2 == 0 ? calibration_of(node, i / 2) : nullptr;
      if (calibration != nullptr && !apart_.contains(calibration)) {
        inputs_.emplace_back(node.args[i], calibration);
        operand.is_narrow = operand.is_operand = true;
        widen(node.args[i], calibration->limit);
      } else if (own.is_narrow && passes_on(source_, node)) {
        operand.is_narrow = true;
        operand.is_wide |= own.is_wide;
        operand.is_operand |= own.is_operand && only_retypes(source_, node);
        widen(node.args[i], values_[root(id)].limit);
        values_[root(id)].group = root(node.args[i]);
      } else {
        (is_residual_add(source_, node) ? operand.is_summand : operand.is_wide) = true;
      }
    }
  }

  NodeId root(NodeId id) {
    while (values_[id].group != id) id = values_[id].group = values_[values_[id].group].group;
    return id;
  }

  void widen(NodeId id, double limit) {
    double& shared = values_[root(id)].limit;
    shared = std::max(shared, limit);
  }

  /// What 1 stands for in a narrow value.
  double step(NodeId id) { return values_[root(id)].limit / top_of(dtype_); }

  [[nodiscard]] Tensor rounded(Tensor x, double unit) const { return cast(times(x, 1 / unit, x->dtype), dtype_); }

  /// The rewriter shows no input to its rule.
  Tensor narrow(const Rewriter& graph, NodeId id) {
    return values_[id].narrow ? values_[id].narrow : narrowed(graph, id, graph(id));
  }

  Tensor narrowed(const Rewriter& graph, NodeId id, Tensor wide) {
    const Node& node = source_[id];
    if (!passes_on(source_, node)) return rounded(wide, step(id));
    std::vector<Tensor> args;
    args.reserve(node.args.size());
    for (const NodeId arg : node.args) args.push_back(narrow(graph, arg));
    return only_retypes(source_, node) ? args[0] : wide.graph->add(node.op, args, node.shape, dtype_, node.attribute);
  }

  /// A residual is read in 8 bits, unless it is stored in more anyway.
  Tensor summand(const Rewriter& graph, NodeId id) {
    if (!values_[id].is_operand || values_[id].is_wide) return graph(id);
    return times(narrow(graph, id), step(id), source_[id].dtype);
  }

  /// A sum of terms in 8 bits. Each input's scale moves into its filter, so that they can share an accumulator.
  Tensor multiply(const Rewriter& graph, const Node& node, const std::vector<int>& indices) {
    const auto& terms = node.as<std::vector<Term>>();
    std::vector<Tensor> inputs;
    std::vector<Balance::Filter> filters;
    for (const int i : indices) {
      const NodeId x = node.args[2 * i];
      const Calibration* calibration = calibration_of(node, i);
      const bool is_apart = apart_.contains(calibration);
      const double unit = is_apart ? calibration->limit / top_of(dtype_) : step(x);
      const Tensor w = master_weights(graph(node.args[2 * i + 1]));
      inputs.push_back(is_apart ? rounded(graph(x), unit) : narrow(graph, x));
      filters.push_back({times(w, unit, node.dtype), terms[i].transposed ? w.rank() - 1 : 0});
    }
    const Balance balance(filters, dtype_);
    std::vector<Tensor> products;
    for (const int i : indices) {
      const Tensor x = inputs[products.size()];
      const Tensor w = balance.operand(filters[products.size()]);
      products.push_back(terms[i].transposed ? dgrad(x, w, terms[i].window, node.shape) : conv(x, w, terms[i].window));
    }
    return balance.sum(products, {}, node.dtype);
  }

  Tensor contract(Rewriter& graph, const Node& node) {
    const auto& terms = node.as<std::vector<Term>>();
    std::vector<Tensor> parts;
    std::vector<Tensor> wide;
    std::vector<int> forward;
    for (int i = 0; i < length(terms); ++i) {
      const Tensor x = graph(node.args[2 * i]);
      if (calibration_of(node, i) == nullptr) {
        wide.push_back(
            x.graph->add(Op::Conv, {x, graph(node.args[2 * i + 1])}, node.shape, node.dtype, std::vector{terms[i]}));
      } else if (terms[i].transposed) {
        parts.push_back(multiply(graph, node, {i}));  // `swap_filters` takes them one by one.
      } else {
        forward.push_back(i);
      }
    }
    if (!forward.empty()) parts.push_back(multiply(graph, node, forward));
    if (!wide.empty()) parts.push_back(join(wide));
    return std::accumulate(parts.begin() + 1, parts.end(), parts[0]);
  }

  const Graph& source_;
  DType dtype_ = DType::Float32;
  std::vector<const Calibration*> calibrations_;  ///< For each node, if it is a filter.
  std::vector<Value> values_;
  std::vector<std::pair<NodeId, const Calibration*>> inputs_;  ///< Of the 8-bit products.
  std::set<const Calibration*> apart_;                         ///< These layers round their input for themselves.
};

}  // namespace

Graph quantize(const Graph& source, Scope scope) {
  Quantizer quantizer(source, scope);
  return Rewriter::apply(source, [&](Rewriter& graph, const Node& node) { return quantizer.replace(graph, node); });
}

}  // namespace spotweld::rewrites
