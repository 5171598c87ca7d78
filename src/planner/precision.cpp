#include "planner/precision.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

namespace spotweld {
namespace {

/// fp32 holds every integer below this. A greater one stays at least as great, so it still compares right with them.
constexpr double kExactBelow = 0x1p24;
constexpr double kUnbounded = std::numeric_limits<double>::max();

bool is_test(Op op) { return is_pointwise(op) && result_of(op) == Result::Bool; }

double type_bound(DType dtype) {
  return dtype == DType::Bool ? 1 : dtype == DType::UInt8 ? 255 : dtype == DType::Int8 ? 128 : kUnbounded;
}

}  // namespace

Precision::Precision(const Graph& graph) : graph_(graph), stored_(graph.size()) {
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    const bool is_known = !is_float(node.dtype) || node.op == Op::Constant;
    bounds_.push_back(is_known ? std::min(type_bound(node.dtype), bound(node)) : kUnbounded);
  }
}

double Precision::bound(const Node& node) const {
  const auto arg = [&](int i) { return bounds_[node.args[i]]; };
  if (is_test(node.op)) return 1;
  switch (node.op) {
    case Op::Constant:
      return std::isfinite(node.number()) ? std::ceil(std::abs(node.number())) : kUnbounded;
    case Op::Index:
      return static_cast<double>(node.shape[node.as<Axes>()[0]]);
    case Op::Second:
      return static_cast<double>(taps(graph_[node.args[0]].as<Window>()));
    case Op::Add:
    case Op::Sub:
      return arg(0) + arg(1);
    case Op::Mul:
      return arg(0) * arg(1);
    case Op::Fma:
      return arg(0) * arg(1) + arg(2);
    case Op::Select:
      return std::max(arg(1), arg(2));
    case Op::Minimum:
    case Op::Maximum:
      return std::max(arg(0), arg(1));
    case Op::Clamp:
      return std::max(arg(1), arg(2));
    case Op::Sum:
      return arg(0) * static_cast<double>(elements(graph_[node.args[0]].shape)) /
             static_cast<double>(elements(node.shape));
    case Op::Conv: {
      const Term& term = node.term();
      const int64_t depth = taps(term.window) * channels(graph_[node.args[0]].shape) / term.groups;
      return arg(0) * arg(1) * static_cast<double>(depth);
    }
    default: {
      constexpr std::array kNeverGrow{Op::Copy,    Op::Cast,   Op::Neg, Op::Abs, Op::Relu,   Op::Fmod,
                                      Op::Reshape, Op::Gather, Op::Max, Op::Min, Op::MaxPool};
      return contains(kNeverGrow, node.op) ? arg(0) : kUnbounded;
    }
  }
}

bool Precision::rounds(NodeId id) const {
  const Node& node = graph_[id];
  if (node.op == Op::Cast || node.op == Op::Second || is_test(node.op)) return false;
  // Saturation changes a value too much for it to depend on what is stored.
  if (is_fp8(node.dtype)) return true;
  return stored_[id] || (!is_float(node.dtype) && (is_pointwise(node.op) || node.op == Op::MaxPool));
}

bool Precision::outgrows_fp32(NodeId id) const { return !is_float(graph_[id].dtype) && bounds_[id] >= kExactBelow; }

bool Precision::computes_in_fp64(NodeId id) const {
  const Node& node = graph_[id];
  if (is_float(node.dtype)) return node.dtype == DType::Float64;
  // These are exact until they are rounded, once, to the kernel's type.
  if (node.args.empty() || is_view(node.op) || node.op == Op::Conv) return false;
  const auto large = std::ranges::count_if(node.args, [&](NodeId arg) { return outgrows_fp32(arg); });
  if (is_test(node.op)) {
    const auto is_small = [&](NodeId arg) { return bounds_[arg] < kExactBelow; };
    return large > 0 && node.args.size() == 2 && std::ranges::none_of(node.args, is_small);
  }
  // A narrower type saturates long before fp32 rounds.
  return outgrows_fp32(id) || (large > 0 && node.op != Op::Cast && node.op != Op::Copy && node.op != Op::Clamp);
}

}  // namespace spotweld
