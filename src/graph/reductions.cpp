#include "graph/gradient_rules.hpp"
#include "graph/ops.hpp"

namespace spotweld {
namespace {

Shape reduced_shape(const Shape& shape, const Axes& axes, bool keep) {
  Shape result;
  for (int axis = 0; axis < length(shape); ++axis) {
    if (!contains(axes, axis)) {
      result.push_back(shape[axis]);
    } else if (keep) {
      result.push_back(1);
    }
  }
  return result;
}

Tensor primitive(Op op, Tensor x, const Axes& axes, bool keep = false) {
  const DType dtype = is_float(x->dtype) ? accumulator(x->dtype) : op == Op::Sum ? DType::Int64 : x->dtype;
  if (axes.empty()) return retype(x, dtype);
  return x.graph->add(op, {x}, reduced_shape(x->shape, axes, keep), dtype, axes);
}

/// The elements behind each of a reduction's results.
double count_of(Tensor reduction) {
  const int64_t count = elements(reduction.arg(0)->shape) / elements(reduction->shape);
  return static_cast<double>(count);
}

}  // namespace

Tensor reduce(Reduce kind, Tensor x, const Axes& axes, bool keep) {
  if (kind == Reduce::AbsMax)
    x = pointwise(Op::Abs, {x}, x->dtype == DType::Int8 ? DType::Int32 : arithmetic(x->dtype));
  if (kind != Reduce::Sum && kind != Reduce::Mean)
    return primitive(kind == Reduce::Min ? Op::Min : Op::Max, x, axes, keep);
  const Tensor total = primitive(Op::Sum, x, axes, keep);
  const int64_t count = elements(x->shape) / elements(total->shape);
  return kind == Reduce::Sum ? total : total / x.graph->constant(static_cast<double>(count));
}

Tensor sum(Tensor x, AxisRange axes) { return primitive(Op::Sum, x, axes.axes()); }

Tensor sum(Tensor x, AxisRange axes, const Shape& shape) {
  return x.graph->add(Op::Sum, {x}, shape, accumulator(x->dtype), axes.axes());
}

Moments moments(Tensor x) { return moments(x, {0, x.rank() - 1}, {channels(x->shape)}); }

Moments moments(Tensor x, AxisRange axes, const Shape& shape) {
  // A kernel that reduces all its axes may write its results directly, which it can do only for a single number.
  if (axes.end == x.rank() && elements(shape) == 1) return moments(reshape(x, {elements(x->shape), 1}), {0, 1}, shape);
  const Tensor mean = x.graph->add(Op::Moments, {x}, shape, accumulator(x->dtype), axes.axes());
  return {mean, x.graph->add(Op::Second, {mean}, mean->shape, mean->dtype)};
}

Tensor over_operand(Tensor value, Tensor reduction) {
  const Shape kept = reduced_shape(reduction.arg(0)->shape, reduction->as<Axes>(), true);
  return value->shape == Shape{channels(kept)} ? value : reshape(value, kept);
}

Tensor variance_gradient(Tensor mean, Tensor g) {
  const Tensor x = mean.arg(0);
  const Tensor centred = x - over_operand(mean, mean);
  return centred * over_operand(g * (2 / count_of(mean)), mean);
}

Tensor reduction_gradient(Tensor y, Tensor g) {
  const Tensor x = y.arg(0);
  if (y->op == Op::Moments) return broadcast_to(over_operand(g * (1 / count_of(y)), y), x->shape);
  const Axes& axes = y->as<Axes>();
  const Shape kept = reduced_shape(x->shape, axes, true);
  if (y->op == Op::Sum) return broadcast_to(reshape(retype(g, arithmetic(x->dtype)), kept), x->shape);
  const Tensor chosen = pointwise(Op::Equal, {stored(x), reshape(y, kept)}, y->dtype);
  return pointwise(Op::Mul, {reshape(g, kept) / primitive(Op::Sum, chosen, axes, true), chosen}, arithmetic(x->dtype));
}

}  // namespace spotweld
