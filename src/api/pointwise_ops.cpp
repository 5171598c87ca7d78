// The ops that work element by element.
#include "api/ops.hpp"
#include "base/check.hpp"
#include "graph/slicing.hpp"

namespace spotweld::api {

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

}  // namespace spotweld::api
