// The ops that only move elements.
#include "api/ops.hpp"
#include "base/check.hpp"

namespace spotweld::api {

Value lower_reshape(const Call& call) {
  const Value& x = call.x[0];
  const Shape& asked = call.record.integers("shape");
  Shape shape = asked;
  const auto open = std::ranges::find(shape, -1);
  if (open != shape.end()) *open = 1;
  check_shape("reshape", shape, kMaxElements);
  if (open != shape.end()) *open = elements(x.shape) / elements(shape);
  check(elements(shape) == elements(x.shape), "reshape: shape {} does not fit {}", x.shape, asked);

  return reshaped(x, shape);
}

Value lower_transpose(const Call& call) {
  const Value& x = call.x[0];
  const Order axes = read_axes(call.record, x.shape);
  check(length(axes) == x.rank(), "transpose: expected {} axes, got {}", x.rank(), call.record.integers("axes"));
  Order order = x.order;
  for (int& axis : order) axis = position_of(axes, axis);
  return {x.tensor, permute(x.shape, axes), order};
}

Value lower_expand(const Call& call) {
  const Shape& shape = read_shape(call.record);
  check(broadcast_shapes("expand", call.x[0].shape, shape) == shape, "expand: shape {} is larger than {}",
        call.x[0].shape, shape);
  Shape padded = call.x[0].shape;
  padded.insert(padded.begin(), shape.size() - padded.size(), 1);
  const Value x = reshaped(call.x[0], padded);
  const Order usual = (call.wanted ? call.wanted : default_order)(x.rank());
  const Order order = length(x.order) == x.rank() ? x.order : usual;
  return from_core(broadcast_to(arrange(x, order), permute(shape, order)), order);
}

Value lower_slice(const Call& call) {
  const auto& [record, operands, lowered, wanted] = call;
  Value x = operands[0];
  const int axis = read_axis("slice", record.integer("axis"), x.shape);
  const int64_t size = x.shape[axis];
  const auto bound = [&](int64_t given) { return given < 0 ? std::max(given, -size) + size : std::min(given, size); };
  const int64_t start = bound(record.integer("start"));
  const int64_t stop = bound(record.integer("stop"));
  check(record.integer("step") > 0, "slice: the step must be positive, got {}", record.integer("step"));
  check(start < stop, "slice: {}:{} leaves nothing of axis {} of shape {}", record.integer("start"),
        record.integer("stop"), axis, x.shape);
  if (size == 1) return x;
  x.tensor = slice(x.tensor, position_of(x.order, axis), start, stop, record.integer("step"));
  x.shape[axis] = x.tensor->shape[position_of(x.order, axis)];
  return x;
}

Value lower_concat(const Call& call) {
  const Value& first = call.x[0];
  const int axis = read_axis("concat", call.record.integer("axis"), first.shape);
  DType dtype = first.dtype();
  Order order = usual_order(first);
  int best = 0;
  for (const Value& x : call.x) {
    Shape others = x.shape;
    if (x.rank() == first.rank()) others[axis] = first.shape[axis];
    check(others == first.shape, "concat: shapes {} and {} may differ only along axis {}", first.shape, x.shape, axis);
    if (x.dtype() != dtype) dtype = promote(dtype, x.dtype());
    if (length(x.order) == x.rank() && claim_to_order(x) > best) {
      order = x.order;
      best = claim_to_order(x);
    }
  }
  const DType narrow = unwidened(first.tensor)->dtype;
  const bool stays_narrow =
      std::ranges::all_of(call.x, [&](const Value& x) { return unwidened(x.tensor)->dtype == narrow; });
  std::vector<core::Tensor> pieces;
  for (const Value& x : call.x)
    pieces.push_back(arrange(x.with(stays_narrow ? unwidened(x.tensor) : retype(x.tensor, dtype)), order));
  const Value y = from_core(retype(concat(pieces, position_of(order, axis)), dtype), order);
  check_shape("concat", y.shape, kMaxElements);
  return y;
}

Value lower_pad(const Call& call) {
  const Value& x = call.x[0];
  const Shape& before = call.record.integers("before");
  const Shape& after = call.record.integers("after");
  check(length(before) == x.rank() && length(after) == x.rank(), "pad: expected {} amounts on each side, got {} and {}",
        x.rank(), before, after);
  const Order order = (call.wanted ? call.wanted : default_order)(x.rank());
  // In the order of `Padding`.
  constexpr std::array<std::string_view, 4> kModes{"reflect", "replicate", "circular", "zeros"};
  const auto* mode = call.record.has("mode") ? std::ranges::find(kModes, call.record.text("mode")) : &kModes.back();
  if (mode == kModes.end())
    fail("pad: the mode must be one of {}, got {}", fmt::join(kModes, ", "), call.record.text("mode"));

  core::Tensor y = arrange(x.with(unwidened(x.tensor)), order);
  if (*mode == "zeros") y = pad(y, permute(before, order), permute(after, order));
  for (int i = x.rank() - 1; i >= 0 && *mode != "zeros"; --i)
    y = pad(y, i, before[order[i]], after[order[i]], static_cast<Padding>(mode - kModes.begin()));
  check_shape("pad", y->shape, kMaxElements);
  return from_core(retype(y, x.dtype()), order);
}

}  // namespace spotweld::api
