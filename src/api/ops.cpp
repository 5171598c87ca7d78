#include "api/ops.hpp"

#include <utility>

#include "base/check.hpp"
#include "graph/slicing.hpp"

namespace spotweld::api {
namespace {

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
  auto& [graph, inputs, outputs, layouts, rewrites] = call.lowered;
  const std::size_t position = graph.inputs().size();
  const bool is_replaced = position < layouts.size();
  const TensorInfo info = describe(call.record, call.record.integers("shape"),
                                   is_replaced ? layouts[position].strides : call.record.integers("strides"));
  const bool aligned =
      is_replaced ? layouts[position].aligned : !call.record.has("aligned") || call.record.flag("aligned");
  const Order order =
      natural_order(info.shape, call.wanted ? call.wanted(length(info.shape)) : memory_order(info.shape, info.strides));
  const core::Tensor x = graph.input(info.name, permute(info.shape, order), parse_dtype(info.dtype),
                                     permute(info.strides, order), aligned);
  inputs.push_back(info);
  if (!is_replaced) layouts.push_back({canonical_strides(info.shape, info.strides), aligned});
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
  check(keeps_apart(x.shape, info.strides), "output {}: strides {} make the elements of shape {} overlap", info.name,
        info.strides, x.shape);
  const int segment = call.record.is_set("backward") ? 1 : 0;
  call.lowered.graph.output(info.name, retype(x.tensor, parse_dtype(info.dtype)), segment,
                            permute(info.strides, x.order));
  call.lowered.outputs.push_back(info);
  return {};
}

Value lower_update(const Call& call) {
  const Value& state = call.x[0];
  check(call.x[1].shape == state.shape, "update: expected shape {}, got {}", state.shape, call.x[1].shape);
  call.lowered.graph.update(state.tensor, arrange(call.x[1], state.order));
  return {};
}

Value lower_fleeting(const Call& call) {
  const auto mark = [&](std::string_view key, const std::vector<TensorInfo>& tensors) {
    for (const int64_t position : call.record.integers(key)) {
      check(0 <= position && position < length(tensors), "fleeting: {} is none of the {} so far", position, key);
      call.lowered.graph.mark_fleeting(tensors[position].name);
    }
  };
  mark("inputs", call.lowered.inputs);
  mark("outputs", call.lowered.outputs);
  return {};
}

Value lower_rewrite(const Call& call) {
  call.lowered.rewrites[call.record.text("name")] = call.record.flag("on");
  return {};
}

// Pointwise ops.

/// The core has an op of the same name.
Value lower_pointwise(const Call& call) {
  const auto [tensors, result] = broadcast(call.record.op, call.x);
  return result.with(pointwise(find_pointwise(call.record.op), tensors, read_dtype(call.record)));
}

Value lower_clamp_backward(const Call& call) {
  const auto [x, result] = broadcast(call.record.op, call.x);
  return result.with(clamp_backward(x[0], x[1], x[2], x[3]));
}

Value lower_cast(const Call& call) {
  const Value& x = call.x[0];
  const DType dtype = parse_dtype(call.record.text("dtype"));
  // Only what comes from memory is sure to carry no more precision than its type.
  const auto is_rounded = [&](core::Tensor t) {
    while (is_view(t->op)) t = t.arg(0);
    return t->dtype == dtype && (t->op == Op::Concat || repeats_pixels((*t.graph)[t.id]));
  };
  const bool only_retypes = x.tensor->op == Op::Copy && is_float(x.dtype()) && !is_fp8(x.dtype());  // Others round.
  if (only_retypes && x.dtype() != dtype && is_rounded(x.tensor.arg(0))) return x.with(x.tensor.arg(0));
  return x.tensor->op == Op::Input && x.dtype() == dtype ? x : x.with(pointwise(Op::Cast, {x.tensor}, dtype));
}

Value lower_calibrated(const Call& call) {
  const core::Tensor w = call.x[0].tensor;
  const Calibration calibration{parse_dtype(call.record.text("dtype")), call.record.number("limit")};
  check(is_float(w->dtype) && !is_fp8(w->dtype), "calibrated: expected a floating type of 16 bits or more, got {}",
        name(w->dtype));
  check(is_quantized(calibration.dtype), "calibrated: expected int8 or an FP8 type, got {}", name(calibration.dtype));
  check(calibration.limit >= 0x1p-64 && calibration.limit <= 0x1p64,
        "calibrated: the limit must be from 2^-64 to 2^64, got {}", calibration.limit);
  return call.x[0].with(call.lowered.graph.add(Op::Copy, {w}, w->shape, w->dtype, calibration));
}

Value lower_index(const Call& call) {
  const Shape& shape = call.x[0].shape;
  const int axis = read_axis("index", call.record.integer("axis"), shape);
  Order order = call.x[0].order;
  if (!contains(order, axis)) order.push_back(axis);
  return {call.lowered.graph.index(permute(shape, order), position_of(order, axis)), shape, order};
}

// Reductions and gradients.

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

/// The operands are y, x and dy, and then any further pairs of y and dy.
Value lower_gradient(const Call& call) {
  check(call.x.size() % 2 == 1, "gradient: the last y has no dy");
  std::vector<core::Tensor> outputs;
  std::vector<core::Tensor> seeds;
  for (int i = 2; i < length(call.x); i += 2) {
    const Value& y = call.x[i == 2 ? 0 : i - 1];
    const Value& dy = call.x[i];
    check(is_float(y.dtype()), "gradient: y must have a floating type, got {}", name(y.dtype()));
    check(dy.shape == y.shape, "gradient: dy must have shape {}, got {}", y.shape, dy.shape);
    outputs.push_back(y.tensor);
    seeds.push_back(arrange(dy, y.order));
  }
  return call.x[1].with(gradient(call.x[1].tensor, outputs, seeds));
}

std::map<std::string_view, OpEntry> make_table() {
  const Preference image = channels_last;
  const Preference usual = default_order;
  // clang-format off
  std::vector<OpEntry> ops{
      {"input", 0, lower_input, {}, {"name", "shape", "dtype", "strides"}, {"aligned"}},
      {"scalar", 0, lower_scalar, {}, {"name", "dtype"}},
      {"constant", 0, lower_constant, {}, {"value", "dtype"}},
      {"output", 1, lower_output, {}, {"name", "dtype", "strides"}, {"backward"}},
      {"clamp_backward", 4, lower_clamp_backward},
      {"cast", 1, lower_cast, {}, {"dtype"}},
      {"index", 1, lower_index, {}, {"axis"}},
      {"sum", 1, lower_reduction<Reduce::Sum>, usual, {"axes"}},
      {"mean", 1, lower_reduction<Reduce::Mean>, usual, {"axes"}},
      {"max", 1, lower_reduction<Reduce::Max>, usual, {"axes"}},
      {"min", 1, lower_reduction<Reduce::Min>, usual, {"axes"}},
      {"absmax", 1, lower_reduction<Reduce::AbsMax>, usual, {"axes"}},
      {"matmul", 2, lower_matmul, row_major, {}, {"tf32"}},
      {"conv", 2, lower_conv, image, {"stride", "padding", "dilation", "groups"}, {"tf32"}},
      {"dgrad", 2, lower_dgrad, image, {"shape", "stride", "padding", "dilation", "groups"}, {"tf32"}},
      {"wgrad", 2, lower_wgrad, image, {"shape", "stride", "padding", "dilation", "groups"}, {"tf32"}},
      {"max_pool", 1, lower_max_pool, image, {"size", "stride", "padding", "propagate_nan"}, {"dilation", "ceil_mode"}},
      {"max_pool_index", 1, lower_max_pool_index, image, {"size", "stride", "padding", "propagate_nan"}},
      {"max_pool_backward", 2, lower_max_pool_backward, image, {"shape", "size", "stride", "padding"}},
      {"avg_pool", 1, lower_avg_pool, image, {"size", "stride", "padding", "count_padding"}, {"ceil_mode"}},
      {"avg_pool_backward", 1, lower_avg_pool_backward, image, {"shape", "size", "stride", "padding", "count_padding"}},
      {"reshape", 1, lower_reshape, {}, {"shape"}},
      {"transpose", 1, lower_transpose, {}, {"axes"}},
      {"gradient", -3, lower_gradient},
      {"update", 2, lower_update, {}, {}, {}, 2},
      {"fleeting", 0, lower_fleeting, {}, {"inputs", "outputs"}, {}, 2},
      {"rewrite", 0, lower_rewrite, {}, {"name", "on"}, {}, 2},
      {"pad", 1, lower_pad, usual, {"before", "after"}, {"mode"}, 2},
      {"slice", 1, lower_slice, {}, {"axis", "start", "stop", "step"}, {}, 2},
      {"concat", -1, lower_concat, {}, {"axis"}, {}, 2},
      {"upsample", 1, lower_upsample, image, {"factor"}, {}, 2},
      {"interpolate", 1, lower_interpolate, image, {"size", "mode", "align_corners"}, {"depth_factor", "height_factor", "width_factor"}, 2},
      {"linear", 2, lower_linear, row_major, {}, {"tf32"}, 2},
      {"batch_norm", 3, lower_batch_norm, image, {"eps"}, {}, 2},
      {"batch_mean", 1, lower_batch_mean, image, {}, {}, 2},
      {"batch_variance", 1, lower_batch_variance, image, {}, {}, 2},
      {"frozen_norm", 5, lower_frozen_norm, image, {"eps"}, {"dtype"}, 2},
      {"sync_norm", 3, lower_sync_norm, image, {"eps", "ranks", "tag", "average_gradients"}, {}, 2},
      {"sync_statistic", 1, lower_sync_statistic, {}, {"name"}, {}, 2},
      {"group_norm", 3, lower_group_norm, image, {"groups", "eps"}, {"dtype"}, 2},
      {"group_statistic", 1, lower_group_statistic, {}, {"name"}, {}, 2},
      {"layer_norm", 3, lower_layer_norm, {}, {"axes", "eps"}, {"dtype"}, 2},
      {"rms_norm", 2, lower_rms_norm, {}, {"axes", "eps"}, {"dtype"}, 2},
      {"softmax", 1, lower_softmax, {}, {"axis"}, {"dtype"}, 2},
      {"attention", 3, lower_attention, row_major, {"scale"}, {}, 2},
      {"calibrated", 1, lower_calibrated, {}, {"dtype", "limit"}, {}, 2},
      {"expand", 1, lower_expand, {}, {"shape"}, {}, 2},
  };
  const std::vector<std::string_view> pointwise_of_version_1{
      "neg", "abs", "sign", "floor", "ceil", "reciprocal", "sqrt", "rsqrt", "exp", "log", "sin", "cos", "erf",
      "add", "sub", "mul", "div", "fmod", "pow", "maximum", "minimum",
      "equal", "not_equal", "less", "less_equal", "greater", "greater_equal",
      "logical_not", "logical_and", "logical_or", "select",
      "relu", "leaky_relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh", "hardswish", "clamp",
      "relu_backward", "leaky_relu_backward", "gelu_backward", "gelu_tanh_backward", "silu_backward",
      "sigmoid_backward", "tanh_backward", "hardswish_backward"};
  // clang-format on
  for (int row = 0; row < static_cast<int>(Op::Cast); ++row) {
    const auto op = static_cast<Op>(row);
    ops.push_back(
        {name(op), arity(op), lower_pointwise, {}, {}, {"dtype"}, contains(pointwise_of_version_1, name(op)) ? 1 : 2});
  }
  std::map<std::string_view, OpEntry> table;
  for (OpEntry& op : ops) table[op.name] = std::move(op);
  return table;
}

}  // namespace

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

const Shape& read_shape(const Record& record) {
  check_shape(record.op, record.integers("shape"), kMaxElements);
  return record.integers("shape");
}

std::optional<DType> read_dtype(const Record& record) {
  return record.has("dtype") ? std::optional(parse_dtype(record.text("dtype"))) : std::nullopt;
}

std::pair<Value, AxisRange> with_neighbours(const Value& x, const Order& axes) {
  Order order = x.order;
  std::ranges::copy_if(axes, std::back_inserter(order), [&](int axis) { return !contains(x.order, axis); });
  const auto is_other = [&](int axis) { return !contains(axes, axis); };
  auto first = std::ranges::find_if_not(order, is_other);
  if (std::any_of(first, first + length(axes), is_other))
    first = std::ranges::stable_partition(order, is_other).begin();
  const auto begin = static_cast<int>(first - order.begin());
  return {{arrange(x, order), x.shape, order}, {begin, begin + length(axes)}};
}

const OpEntry& find_op(std::string_view name) {
  static const std::map<std::string_view, OpEntry> table = make_table();
  const auto found = table.find(name);
  check(found != table.end(), "graph: there is no op named \"{}\"", name);
  return found->second;
}

std::vector<Preference> preferences(std::span<const Record> records) {
  std::vector<Preference> wanted(records.size());
  for (int id = length(records) - 1; id >= 0; --id) {
    const Record& record = records[id];
    const OpEntry& op = find_op(record.op);
    const bool keeps_axes = contains(
        std::array{lower_pointwise, lower_cast, lower_calibrated, lower_slice, lower_concat, lower_pad}, op.lower);
    Preference own = keeps_axes && wanted[id] != nullptr ? wanted[id] : op.prefers;
    if (op.lower == lower_output && record.integers("strides").empty()) own = default_order;
    for (const int operand : record.operands) {
      if (own != nullptr && operand >= 0 && operand < id) wanted[operand] = own;
    }
  }
  return wanted;
}

}  // namespace spotweld::api
