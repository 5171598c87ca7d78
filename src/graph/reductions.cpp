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

}  // namespace

Tensor reduce(Reduce kind, Tensor x, const Axes& axes) {
  if (kind == Reduce::AbsMax)
    x = pointwise(Op::Abs, {x}, x->dtype == DType::Int8 ? DType::Int32 : arithmetic(x->dtype));
  if (kind != Reduce::Sum && kind != Reduce::Mean) return primitive(kind == Reduce::Min ? Op::Min : Op::Max, x, axes);
  const Tensor total = primitive(Op::Sum, x, axes);
  const int64_t count = elements(x->shape) / elements(total->shape);
  return kind == Reduce::Sum ? total : total / x.graph->constant(static_cast<double>(count));
}

Tensor sum(Tensor x, AxisRange axes) { return primitive(Op::Sum, x, axes.axes()); }

Moments moments(Tensor x) {
  const Axes axes = AxisRange{0, x.rank() - 1}.axes();
  const Tensor mean = x.graph->add(Op::Moments, {x}, {channels(x->shape)}, accumulator(x->dtype), axes);
  return {mean, x.graph->add(Op::Second, {mean}, mean->shape, mean->dtype)};
}

Tensor reduction_gradient(Tensor y, Tensor g) {
  const Tensor x = y.arg(0);
  if (y->op == Op::Moments) return broadcast_to(g * (1 / static_cast<double>(rows(x->shape))), x->shape);
  const Axes& axes = y->as<Axes>();
  const Shape kept = reduced_shape(x->shape, axes, true);
  if (y->op == Op::Sum) return broadcast_to(reshape(retype(g, arithmetic(x->dtype)), kept), x->shape);
  const Tensor chosen = pointwise(Op::Equal, {stored(x), reshape(y, kept)}, y->dtype);
  return pointwise(Op::Mul, {reshape(g, kept) / primitive(Op::Sum, chosen, axes, true), chosen}, arithmetic(x->dtype));
}

}  // namespace spotweld
