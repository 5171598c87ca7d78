// Public tensors are N,C,H,W and the core's N,H,W,C. A value says which axis is which, so that transposes, and axes
// of size 1, cost nothing until two values that disagree meet.
#pragma once

#include <span>
#include <utility>

#include "graph/ops.hpp"

namespace spotweld::api {

namespace core = spotweld;

/// For each axis of a core tensor, its public axis. Axes of size 1 may be left out.
using Order = std::vector<int>;
/// The order in which an op takes an operand of some rank. Null if any will do.
using Preference = Order (*)(int rank);

struct Value {
  core::Tensor tensor;
  Shape shape;
  Order order;

  [[nodiscard]] int rank() const { return length(shape); }
  [[nodiscard]] DType dtype() const { return tensor->dtype; }
  /// Another tensor whose axes mean the same.
  [[nodiscard]] Value with(core::Tensor other) const { return {other, shape, order}; }
};

inline Order row_major(int rank) { return AxisRange{0, rank}.axes(); }
/// Axis 1 comes last.
Order channels_last(int rank);
/// The default layout: channels-last for rank 4, else row-major.
inline Order default_order(int rank) { return rank == 4 ? channels_last(rank) : row_major(rank); }
/// From the outermost axis in memory to the innermost.
Order memory_order(const Shape& shape, const Strides& strides);
/// How a new value of that shape lives in the core. A vector has only its one axis, like a reduction's result.
Order natural_order(const Shape& shape, const Order& otherwise);

/// An order of all axes for a value that lacks some: the default, unless only channels-last keeps its own.
Order usual_order(const Value& x);

/// Sizes or strides in the core's order.
Shape permute(const Shape& values, const Order& order);

/// The value's tensor with exactly these axes.
core::Tensor arrange(const Value& x, const Order& order);
/// The value of a core tensor that has all its axes.
Value from_core(core::Tensor x, const Order& order);

/// The same elements in another shape. They keep their order in memory where the axes that merge lie side by side.
Value reshaped(const Value& x, const Shape& shape);

/// The same value, with some of its axes side by side in the core, and their place there.
std::pair<Value, AxisRange> with_neighbours(const Value& x, const Order& axes);

/// A view of a computed value forces it into memory, so such an operand has the greater claim to keep its order.
inline int claim_to_order(const Value& x) { return x.tensor->args.empty() || is_view(x.tensor->op) ? 1 : 2; }

/// Operands as the core can broadcast them, and the result's axes.
struct Broadcast {
  std::vector<core::Tensor> tensors;
  Value result;  ///< Without a tensor.
};
Broadcast broadcast(std::string_view op, std::span<const Value> operands);

}  // namespace spotweld::api
