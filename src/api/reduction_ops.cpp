// Reductions, and the gradient of one value for another.
#include "api/ops.hpp"
#include "base/check.hpp"

namespace spotweld::api {

Value lower_reduction(const Call& call, Reduce kind) {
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
  return result.with(reduce(kind, x.tensor, axes));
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

}  // namespace spotweld::api
