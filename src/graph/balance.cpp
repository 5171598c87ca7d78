#include "graph/balance.hpp"

namespace spotweld {

Tensor to_tf32(Tensor x) {
  // The first sum has no room for x's last 13 bits.
  const Tensor sum = pointwise(Op::Fma, {x, x.graph->constant(0x1p13), x}, x->dtype);
  return pointwise(Op::Fma, {x, x.graph->constant(-0x1p13), sum}, x->dtype);
}

Balance::Balance(const std::vector<Filter>& filters, DType dtype, bool tf32) : dtype_(dtype), tf32_(tf32) {
  if (dtype != DType::Float16 && !is_quantized(dtype)) return;
  Tensor peak = filters[0].exact.graph->constant(0x1p-100);  // Weights that are all zero need a factor too.
  for (const auto& [exact, output_axis] : filters) {
    Axes others = AxisRange{0, exact.rank()}.axes();
    std::erase(others, output_axis);
    peak = pointwise(Op::Maximum, {reduce(Reduce::AbsMax, exact, others), peak});
  }
  factor_ = peak * (is_quantized(dtype) ? 1 / top_of(dtype) : 0x1p-15);
}

Tensor Balance::operand(const Filter& filter) const {
  if (tf32_) return to_tf32(filter.exact);
  return cast(factor_ ? filter.exact / factor_for(filter) : filter.exact, dtype_);
}

Tensor Balance::rounded(const Filter& filter) const {
  return factor_ ? operand(filter) * factor_for(filter) : operand(filter);
}

Tensor Balance::sum(const std::vector<Tensor>& products, Tensor shift, DType dtype) const {
  const Tensor total = join(products);
  if (!factor_) return shift ? pointwise(Op::Add, {total, shift}, dtype) : retype(total, dtype);
  std::vector<Tensor> operands(total->args.size());
  for (int i = 0; i < length(operands); ++i) operands[i] = total.arg(i);
  const Tensor wide = is_quantized(dtype_)
                          ? total
                          : total.graph->add(Op::Conv, operands, total->shape, DType::Float32, total->attribute);
  return shift ? pointwise(Op::Fma, {wide, factor_, shift}, dtype) : pointwise(Op::Mul, {wide, factor_}, dtype);
}

Tensor Balance::factor_for(const Filter& filter) const {
  Shape shape(filter.exact.rank() - filter.output_axis, 1);
  shape[0] = channels(factor_->shape);
  return reshape(factor_, shape);
}

}  // namespace spotweld
