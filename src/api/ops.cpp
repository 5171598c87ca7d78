#include "api/ops.hpp"

#include <utility>

#include "base/check.hpp"

namespace spotweld::api {
namespace {

/// Of a tensor's elements, and of the distance between two of them. It leaves byte counts and their sums room.
constexpr int64_t kMaxElements = int64_t{1} << 50;

int read_axis(std::string_view op, int64_t axis, const Shape& shape) {
  check(-length(shape) <= axis && axis < length(shape), "{}: shape {} has no axis {}", op, shape, axis);
  return static_cast<int>(axis < 0 ? axis + length(shape) : axis);
}

Order read_axes(const Record& record, const Shape& shape) {
  Order axes;
  for (const int64_t given : record.integers("axes")) {
    const int axis = read_axis(record.op, given, shape);
    check(!contains(axes, axis), "{}: axis {} is given twice", record.op, axis);
    axes.push_back(axis);
  }
  return axes;
}

// Inputs and outputs.

TensorInfo describe(const Record& record, const Shape& shape, Strides strides) {
  const std::string who = record.op + " " + record.text("name");
  check(!record.text("name").empty(), "{}: the name must not be empty", record.op);
  check_shape(who, shape, kMaxElements);
  if (strides.empty()) {
    strides = shape;
    const Order order = default_order(length(shape));
    for (int64_t step = 1, i = length(order) - 1; i >= 0; --i) step *= std::exchange(strides[order[i]], step);
  }
  check(strides.size() == shape.size(), "{}: shape {} and strides {} differ in rank", who, shape, strides);
  int64_t span = 1;
  for (int axis = 0; axis < length(shape); ++axis) {
    check(strides[axis] >= 0, "{}: strides must not be negative, got {}", who, strides);
    check(strides[axis] <= kMaxElements / shape[axis], "{}: strides {} are too large", who, strides);
    span += (shape[axis] - 1) * strides[axis];
  }
  const std::string& dtype = record.text("dtype");
  return {record.text("name"), shape, dtype, strides, static_cast<std::size_t>(span * size_of(parse_dtype(dtype)))};
}

Value lower_input(const Call& call) {
  auto& [graph, inputs, outputs, layouts] = call.lowered;
  const std::size_t position = graph.inputs().size();
  const bool is_replaced = position < layouts.size();
  const TensorInfo info = describe(call.record, call.record.integers("shape"),
                                   is_replaced ? layouts[position].strides : call.record.integers("strides"));
  const bool aligned = !is_replaced || layouts[position].aligned;
  const Order order = natural_order(info.shape);
  const core::Tensor x = graph.input(info.name, permute(info.shape, order), parse_dtype(info.dtype),
                                     permute(info.strides, order), aligned);
  inputs.push_back(info);
  if (!is_replaced) layouts.push_back(make_layout(info.shape, info.strides, true));
  return {x, info.shape, order};
}

Value lower_scalar(const Call& call) {
  TensorInfo info = describe(call.record, {}, {});
  info.is_scalar = true;
  const core::Tensor x = call.lowered.graph.scalar(info.name, parse_dtype(info.dtype));
  call.lowered.inputs.push_back(info);
  return {x};
}

Value lower_constant(const Call& call) {
  const double value = call.record.number("value");
  return {call.lowered.graph.constant(value, parse_dtype(call.record.text("dtype")))};
}

Value lower_output(const Call& call) {
  const Value& x = call.x[0];
  const TensorInfo info = describe(call.record, x.shape, call.record.integers("strides"));
  // The core checks this too, but would speak of its own order of axes.
  check(keeps_apart(x.shape, info.strides), "output {}: strides {} make the elements of shape {} overlap", info.name,
        info.strides, x.shape);
  call.lowered.graph.output(info.name, retype(x.tensor, parse_dtype(info.dtype)), 0, permute(info.strides, x.order));
  call.lowered.outputs.push_back(info);
  return {};
}

// Pointwise ops.

/// The core has an op of the same name.
Value lower_pointwise(const Call& call) {
  const auto [tensors, result] = broadcast(call.record.op, call.x);
  return result.with(pointwise(parse_pointwise(call.record.op), tensors));
}

Value lower_clamp_backward(const Call& call) {
  const auto [x, result] = broadcast(call.record.op, call.x);
  return result.with(clamp_backward(x[0], x[1], x[2], x[3]));
}

Value lower_cast(const Call& call) {
  const Value& x = call.x[0];
  const DType dtype = parse_dtype(call.record.text("dtype"));
  // A computed value of that type may still carry more precision.
  return x.tensor->op == Op::Input && x.dtype() == dtype ? x : x.with(pointwise(Op::Cast, {x.tensor}, dtype));
}

Value lower_index(const Call& call) {
  const Shape& shape = call.x[0].shape;
  const int axis = read_axis("index", call.record.integer("axis"), shape);
  Order order = call.x[0].order;
  if (!contains(order, axis)) order.push_back(axis);
  const auto position = static_cast<int>(std::ranges::find(order, axis) - order.begin());
  return {call.lowered.graph.index(permute(shape, order), position), shape, order};
}

// Reductions and shapes.

template <Reduce kKind>
Value lower_reduction(const Call& call) {
  const Value& x = call.x[0];
  Order reduced = read_axes(call.record, x.shape);
  if (reduced.empty()) reduced = row_major(x.rank());
  Value result{.shape = x.shape};
  for (const int axis : reduced) result.shape[axis] = 1;
  core::Axes axes;
  for (int i = 0; i < length(x.order); ++i) {
    if (contains(reduced, x.order[i])) {
      axes.push_back(i);
    } else {
      result.order.push_back(x.order[i]);
    }
  }
  return result.with(reduce(kKind, x.tensor, axes));
}

Value lower_reshape(const Call& call) {
  const Value& x = call.x[0];
  const Shape& asked = call.record.integers("shape");
  Shape shape = asked;
  const auto open = std::ranges::find(shape, -1);
  if (open != shape.end()) *open = 1;
  check_shape("reshape", shape, kMaxElements);
  if (open != shape.end()) *open = elements(x.shape) / elements(shape);
  check(elements(shape) == elements(x.shape), "reshape: shape {} does not fit {}", x.shape, asked);

  const auto long_axes = [](Order axes, const Shape& sizes) {
    std::erase_if(axes, [&](int axis) { return sizes[axis] == 1; });
    return axes;
  };
  const Order from = long_axes(row_major(x.rank()), x.shape);
  const Order to = long_axes(row_major(length(shape)), shape);
  if (permute(x.shape, from) != permute(shape, to)) {
    return from_core(reshape(arrange(x, row_major(x.rank())), shape), row_major(length(shape)));
  }
  // Only axes of size 1 come or go, so the others keep their order in memory.
  Order order = long_axes(x.order, x.shape);
  const core::Tensor squeezed = arrange(x, order);
  for (int& axis : order) axis = to[std::ranges::find(from, axis) - from.begin()];
  return {squeezed, shape, order};
}

Value lower_transpose(const Call& call) {
  const Value& x = call.x[0];
  const Order axes = read_axes(call.record, x.shape);
  check(length(axes) == x.rank(), "transpose: expected {} axes, got {}", x.rank(), call.record.integers("axes"));
  Order order = x.order;
  for (int& axis : order) axis = static_cast<int>(std::ranges::find(axes, axis) - axes.begin());
  return {x.tensor, permute(x.shape, axes), order};
}

Value lower_gradient(const Call& call) {
  const Value& y = call.x[0];
  const Value& x = call.x[1];
  const Value& dy = call.x[2];
  check(is_float(y.dtype()), "gradient: y must have a floating type, got {}", name(y.dtype()));
  check(dy.shape == y.shape, "gradient: dy must have shape {}, got {}", y.shape, dy.shape);
  return x.with(gradient(x.tensor, {y.tensor}, {arrange(dy, y.order)}));
}

std::vector<OpEntry> make_table() {
  std::vector<OpEntry> table{
      {"input", 0, lower_input, {"name", "shape", "dtype", "strides"}},
      {"scalar", 0, lower_scalar, {"name", "dtype"}},
      {"constant", 0, lower_constant, {"value", "dtype"}},
      {"output", 1, lower_output, {"name", "dtype", "strides"}},
      {"clamp_backward", 4, lower_clamp_backward},
      {"cast", 1, lower_cast, {"dtype"}},
      {"index", 1, lower_index, {"axis"}},
      {"sum", 1, lower_reduction<Reduce::Sum>, {"axes"}},
      {"mean", 1, lower_reduction<Reduce::Mean>, {"axes"}},
      {"max", 1, lower_reduction<Reduce::Max>, {"axes"}},
      {"min", 1, lower_reduction<Reduce::Min>, {"axes"}},
      {"absmax", 1, lower_reduction<Reduce::AbsMax>, {"axes"}},
      {"matmul", 2, lower_matmul},
      {"conv", 2, lower_conv, {"stride", "padding", "dilation", "groups"}},
      {"dgrad", 2, lower_dgrad, {"shape", "stride", "padding", "dilation", "groups"}},
      {"wgrad", 2, lower_wgrad, {"shape", "stride", "padding", "dilation", "groups"}},
      {"max_pool", 1, lower_max_pool, {"size", "stride", "padding", "propagate_nan"}},
      {"max_pool_index", 1, lower_max_pool_index, {"size", "stride", "padding", "propagate_nan"}},
      {"max_pool_backward", 2, lower_max_pool_backward, {"shape", "size", "stride", "padding"}},
      {"avg_pool", 1, lower_avg_pool, {"size", "stride", "padding", "count_padding"}},
      {"avg_pool_backward", 1, lower_avg_pool_backward, {"shape", "size", "stride", "padding", "count_padding"}},
      {"reshape", 1, lower_reshape, {"shape"}},
      {"transpose", 1, lower_transpose, {"axes"}},
      {"gradient", 3, lower_gradient},
  };
  // clang-format off
  for (const std::string_view op : {
      "neg", "abs", "sign", "floor", "ceil", "reciprocal", "sqrt", "rsqrt", "exp", "log", "sin", "cos", "erf",
      "add", "sub", "mul", "div", "fmod", "pow", "maximum", "minimum",
      "equal", "not_equal", "less", "less_equal", "greater", "greater_equal",
      "logical_not", "logical_and", "logical_or", "select",
      "relu", "leaky_relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh", "hardswish", "clamp",
      "relu_backward", "leaky_relu_backward", "gelu_backward", "gelu_tanh_backward", "silu_backward",
      "sigmoid_backward", "tanh_backward", "hardswish_backward"}) {
    table.push_back({op, arity(parse_pointwise(op)), lower_pointwise});
  }
  // clang-format on
  return table;
}

}  // namespace

Layout make_layout(const Shape& shape, Strides strides, bool aligned) {
  for (int axis = 0; axis < std::min(length(shape), length(strides)); ++axis) strides[axis] *= shape[axis] > 1 ? 1 : 0;
  return {std::move(strides), aligned};
}

const Shape& read_shape(const Record& record) {
  check_shape(record.op, record.integers("shape"), kMaxElements);
  return record.integers("shape");
}

const OpEntry& find_op(std::string_view name) {
  static const std::vector<OpEntry> table = make_table();
  const auto found = std::ranges::find(table, name, &OpEntry::name);
  check(found != table.end(), "graph: there is no op named \"{}\"", name);
  return *found;
}

}  // namespace spotweld::api
