// The batch norms. Their channels are axis 1, as in PyTorch, and the core's last.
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
  const auto* found = std::ranges::find(kNames, call.record.text("name"));
  check(call.x[0].tensor->op == Op::SyncNorm && found != kNames.end(),
        "sync_statistic: expected one of {} of a sync_norm", fmt::join(kNames, ", "));
  return as_vector(call.x[0].tensor.arg(3 + static_cast<int>(found - kNames.begin())));
}

}  // namespace spotweld::api
