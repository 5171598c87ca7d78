// The norms. The channels of a batch or group norm are axis 1, as in PyTorch, and the core's last.
#include <utility>

#include "api/ops.hpp"
#include "base/check.hpp"

namespace spotweld::api {
namespace {

core::Tensor rows_of(const Call& call) {
  const Value& x = call.x[0];
  check(x.rank() >= 2 && is_float(x.dtype()), "{}: x must be floating and have channels, got {} of shape {}",
        call.record.op, name(x.dtype()), x.shape);
  return arrange(x, channels_last(x.rank()));
}

/// An operand with a value for each channel, as a vector. A number stands for all of them.
core::Tensor per_channel(const Call& call, int operand, std::string_view what) {
  const Value& value = call.x[operand];
  const Shape vector{call.x[0].shape[1]};
  if (value.tensor->op == Op::Constant && value.shape.empty())
    return call.lowered.graph.constant(value.tensor->number(), accumulator(call.x[0].dtype()), vector);
  const int axis = value.rank() == 1 ? 0 : value.rank() - call.x[0].rank() + 1;  // As broadcasting would have it.
  check(elements(value.shape) == vector[0] && (axis == 0 || axis == 1) && value.shape[axis] == vector[0],
        "{}: the {} must have one value for each of {} channels, as a vector or along axis 1 of x, got shape {}",
        call.record.op, what, vector[0], value.shape);
  return reshape(value.tensor, vector);
}

double read_eps(const Record& record) {
  check(record.number("eps") >= 0, "{}: eps must not be negative, got {}", record.op, record.number("eps"));
  return record.number("eps");
}

Value like_rows(core::Tensor y) { return from_core(y, channels_last(y.rank())); }
Value as_vector(core::Tensor x) { return from_core(x, {0}); }
Moments moments_of(const Call& call) { return moments(retype(rows_of(call), arithmetic(call.x[0].dtype()))); }

DType result_type(const Call& call) { return read_dtype(call.record).value_or(arithmetic(call.x[0].dtype())); }

/// The operand of a layer or RMS norm, and where the axes that it normalizes are.
std::pair<Value, AxisRange> layers_of(const Call& call) {
  const Value& x = call.x[0];
  check(is_float(x.dtype()), "{}: x must be floating, got {}", call.record.op, name(x.dtype()));
  const Order axes = read_axes(call.record, x.shape);
  check(!axes.empty(), "{}: expected at least one axis", call.record.op);
  return with_neighbours(x, axes);
}

/// `op` of the normalized x, and of the norm's other operands.
Value with_parameters(const Call& call, Op op, const Value& normal) {
  std::vector<Value> operands(call.x.begin(), call.x.end());
  operands[0] = normal;
  const auto [tensors, result] = broadcast(call.record.op, operands);
  check(result.shape == normal.shape, "{}: the gain or the bias is larger than x, which has shape {}", call.record.op,
        normal.shape);
  return result.with(pointwise(op, tensors, result_type(call)));
}

}  // namespace

Value lower_batch_norm(const Call& call) {
  const core::Tensor x = rows_of(call);
  return like_rows(batch_norm(x, per_channel(call, 1, "gain"), per_channel(call, 2, "bias"), read_eps(call.record)));
}

Value lower_batch_mean(const Call& call) { return as_vector(moments_of(call).mean); }
Value lower_batch_variance(const Call& call) { return as_vector(moments_of(call).variance); }

Value lower_frozen_norm(const Call& call) {
  const core::Tensor x = rows_of(call);
  const Moments given{per_channel(call, 3, "mean"), per_channel(call, 4, "variance")};
  return like_rows(frozen_norm(x, per_channel(call, 1, "gain"), per_channel(call, 2, "bias"), given,
                               read_eps(call.record), read_dtype(call.record)));
}

Value lower_sync_norm(const Call& call) {
  const Record& record = call.record;
  const core::Tensor x = rows_of(call);
  const int64_t ranks = record.integer("ranks");
  const int64_t tag = record.integer("tag");
  check(std::in_range<int>(ranks) && std::in_range<int>(tag), "sync_norm: {} ranks or the tag {} are too many", ranks,
        tag);
  const Peers peers{static_cast<int>(ranks), static_cast<int>(tag), record.flag("average_gradients")};
  return like_rows(sync_norm(x, per_channel(call, 1, "gain"), per_channel(call, 2, "bias"), read_eps(record), peers));
}

Value lower_sync_statistic(const Call& call) {
  constexpr std::array<std::string_view, 3> kNames{"mean", "variance", "count"};  // The norm's operands from 3 on.
  const int which = position_of(kNames, call.record.text("name"));
  check(call.x[0].tensor->op == Op::SyncNorm && which < length(kNames),
        "sync_statistic: expected one of {} of a sync_norm", fmt::join(kNames, ", "));
  return as_vector(call.x[0].tensor.arg(3 + which));
}

Value lower_group_norm(const Call& call) {
  const core::Tensor x = rows_of(call);
  const int64_t groups = call.record.integer("groups");
  check(groups > 0 && channels(x->shape) % groups == 0, "group_norm: {} channels do not fall into {} groups",
        channels(x->shape), groups);
  const core::Tensor gain = per_channel(call, 1, "gain");
  const core::Tensor bias = per_channel(call, 2, "bias");
  const core::Tensor images = x.rank() > 2 ? x : reshape(x, {x->shape[0], 1, x->shape[1]});
  const core::Tensor y =
      group_norm(images, {1, images.rank() - 1}, groups, gain, bias, read_eps(call.record), result_type(call));
  return like_rows(reshape(y, x->shape));
}

Value lower_group_statistic(const Call& call) {
  const core::Tensor norm = call.x[0].tensor;
  const std::string& which = call.record.text("name");
  check(norm->op == Op::GroupNorm && (which == "mean" || which == "variance"),
        "group_statistic: expected the mean or the variance of a group_norm");
  const core::Tensor statistic = norm.arg(which == "mean" ? 3 : 4);
  return from_core(reshape(statistic, {statistic->shape[0], product(statistic->shape, 1, statistic.rank())}), {0, 1});
}

Value lower_layer_norm(const Call& call) {
  const auto [x, axes] = layers_of(call);
  core::Graph& graph = call.lowered.graph;
  // All that follows the axes is normalized apart, as the channels of an instance norm are.
  const core::Tensor normal =
      group_norm(x.tensor, axes, product(x.tensor->shape, axes.end, x.tensor.rank()), graph.constant(1),
                 graph.constant(0), read_eps(call.record), accumulator(x.dtype()));
  return with_parameters(call, Op::Fma, x.with(normal));
}

Value lower_rms_norm(const Call& call) {
  const auto [x, axes] = layers_of(call);
  const core::Tensor squares = pointwise(Op::Mul, {x.tensor, x.tensor}, accumulator(x.dtype()));
  const core::Tensor mean = reduce(Reduce::Mean, squares, axes.axes(), /*keep=*/true);
  return with_parameters(call, Op::Mul, x.with(x.tensor * rsqrt(mean + read_eps(call.record))));
}

}  // namespace spotweld::api
