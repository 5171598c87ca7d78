#include "api/ops.hpp"

#include <utility>

#include "base/check.hpp"

namespace spotweld::api {
namespace {

template <Reduce kKind>
Value lower_reduction_of(const Call& call) {
  return lower_reduction(call, kKind);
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
      {"sum", 1, lower_reduction_of<Reduce::Sum>, usual, {"axes"}},
      {"mean", 1, lower_reduction_of<Reduce::Mean>, usual, {"axes"}},
      {"max", 1, lower_reduction_of<Reduce::Max>, usual, {"axes"}},
      {"min", 1, lower_reduction_of<Reduce::Min>, usual, {"axes"}},
      {"absmax", 1, lower_reduction_of<Reduce::AbsMax>, usual, {"axes"}},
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
