#include "graph/norm.hpp"

namespace spotweld {
namespace {

/// A per-channel operand in the type of the statistics of x.
Tensor widened(Tensor vector, Tensor x) { return retype(vector, accumulator(x->dtype)); }

Tensor apply(Tensor x, const Affine& affine, std::optional<DType> dtype = {}) {
  return pointwise(Op::Fma, {x, affine.scale, affine.shift}, dtype.value_or(arithmetic(x->dtype)));
}

}  // namespace

Affine affine(Tensor gain, Tensor bias, Moments statistics, double eps) {
  const Tensor inverse_std = rsqrt(statistics.variance + eps);
  const Tensor scale = gain * inverse_std;
  return {inverse_std, scale, bias - statistics.mean * scale};
}

Affine affine(Tensor norm) { return affine(norm.arg(1), norm.arg(2), {norm.arg(3), norm.arg(4)}, norm->number()); }

Tensor batch_norm(Tensor x, Tensor gain, Tensor bias, double eps) {
  x = retype(x, arithmetic(x->dtype));
  const Moments batch = moments(x);
  const std::vector<Tensor> args{x, widened(gain, x), widened(bias, x), batch.mean, batch.variance};
  return x.graph->add(Op::BatchNorm, args, x->shape, x->dtype, to_number(eps));
}

Tensor frozen_norm(Tensor x, Tensor gain, Tensor bias, Moments statistics, double eps, std::optional<DType> dtype) {
  const Moments wide{widened(statistics.mean, x), widened(statistics.variance, x)};
  return apply(x, affine(widened(gain, x), widened(bias, x), wide, eps), dtype);
}

Tensor decompose_batch_norm(Tensor norm) { return apply(norm.arg(0), affine(norm)); }

NormSums norm_sums(Tensor norm, Tensor g) {
  const Tensor inverse_std = affine(norm).inverse_std;
  const Tensor dbias = sum_rows(g);
  return {sum_rows(g * (norm.arg(0) - norm.arg(3))) * inverse_std, dbias};
}

Tensor norm_input_gradient(Tensor norm, Tensor g, const NormSums& sums, Tensor share) {
  const Tensor x = norm.arg(0);
  const Tensor mean = norm.arg(3);
  const auto [inverse_std, scale, shift] = affine(norm);
  const Tensor slope = scale * inverse_std * sums.dgain * share;
  const Tensor offset = scale * sums.dbias * share - slope * mean;
  return pointwise(Op::Fma, {g, scale, pointwise(Op::Fma, {x, slope, offset})}, x->dtype);
}

std::vector<Tensor> batch_norm_gradients(Tensor norm, Tensor g) {
  const NormSums sums = norm_sums(norm, g);
  const Tensor share = g.graph->constant(-1 / static_cast<double>(rows(norm->shape)));
  return {norm_input_gradient(norm, g, sums, share), sums.dgain, sums.dbias, {}, {}};
}

}  // namespace spotweld
