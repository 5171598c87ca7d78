#include "graph/gram.hpp"

#include "graph/norm.hpp"

namespace spotweld {
namespace {

Tensor column(Tensor vector) { return reshape(vector, {channels(vector->shape), 1}); }
Tensor flip(Tensor matrix) { return transpose(matrix, {1, 0}); }

/// The small fp32 matrices that forward and backward share; the graph builds each only once. They are C by K, so
/// that sums over C run down columns, as they do in any other kernel.
struct Algebra {
  Algebra(Tensor a, Tensor filter) : per_row(1 / static_cast<double>(rows(a->shape))) {
    const int64_t narrow = channels(a->shape);
    w = retype(flip(reshape(filter, {filter->shape[0], narrow})), accumulator(a->dtype));
    center = sum_rows(a) * per_row;
    const Tensor covariance = wgrad(a, a, {}, {narrow, narrow}) * per_row - column(center) * center;
    spread = dgrad(covariance, w, {}, w->shape);
  }

  double per_row;
  Tensor w;
  Tensor center;  ///< The mean of a.
  Tensor spread;  ///< The covariance of a, times w.
};

Tensor scaled_weights(Tensor norm, const Algebra& algebra) { return cast(algebra.w * affine(norm).scale, norm->dtype); }

}  // namespace

Moments gram_moments(Tensor a, Tensor w) {
  const Algebra algebra(a, w);
  const Tensor variance = sum_rows(algebra.spread * algebra.w);
  // Rounding can leave a constant channel's variance just below zero.
  return {sum_rows(algebra.w * column(algebra.center)), relu(variance)};
}

Tensor gram_norm(Tensor a, Tensor w, Tensor gain, Tensor bias, double eps) {
  const auto [mean, variance] = gram_moments(a, w);
  const Shape shape = with_channels(a->shape, w->shape[0]);
  return a.graph->add(Op::GramNorm, {a, gain, bias, mean, variance, w}, shape, a->dtype, to_number(eps));
}

Tensor lower_gram_norm(Tensor norm) {
  const auto [inverse_std, scale, shift] = affine(norm);
  return pointwise(Op::Fma, {conv(norm.arg(0), norm.arg(5)), scale, shift}, norm->dtype);
}

Tensor fold_gram_norm(Tensor norm) {
  const Algebra algebra(norm.arg(0), norm.arg(5));
  const Tensor weights = scaled_weights(norm, algebra);
  // From the rounded weights, so that the output's mean is still the bias.
  const Tensor shift = norm.arg(2) - sum_rows(weights * column(algebra.center));
  return pointwise(Op::Add, {dgrad(norm.arg(0), weights, {}, norm->shape), shift}, norm->dtype);
}

std::vector<Tensor> gram_norm_gradients(Tensor norm, Tensor g) {
  const Tensor a = norm.arg(0);
  const Tensor mean = norm.arg(3);
  const Algebra algebra(a, norm.arg(5));
  const auto& [per_row, w, center, spread] = algebra;
  const auto [inverse_std, scale, shift] = affine(norm);

  const Tensor dbias = sum_rows(g);
  const Tensor cross = wgrad(g, a, {}, w->shape);
  const Tensor dgain = (sum_rows(cross * w) - mean * dbias) * inverse_std;
  const Tensor slope = -(scale * inverse_std * dgain);
  const Tensor dw = column(scale) * (flip(cross) - column(dbias) * center) + column(slope) * flip(spread);

  // da = g @ from_g + a @ from_a + offset. The offset comes from the rounded matrices, so that da sums to zero.
  const Tensor from_g = scaled_weights(norm, algebra);
  const Tensor offset_g = sum(from_g * dbias, {1, 2}) * -per_row;
  const Tensor filter = retype(reshape(norm.arg(5), dw->shape), w->dtype);
  const Tensor exact = wgrad(filter * column(slope), filter, {}, {w->shape[0], w->shape[0]}) * per_row;
  Tensor from_a = cast(exact, a->dtype);
  std::vector<Tensor> products{conv(g, from_g), dgrad(a, from_a, {}, a->shape)};
  if (is_half(a->dtype)) {
    // Its terms cancel where w is blind to most of a, so it takes two 16-bit operands.
    const Tensor rest = cast(exact - from_a, a->dtype);
    products.push_back(dgrad(a, rest, {}, a->shape));
    from_a = pointwise(Op::Add, {from_a, rest}, exact->dtype);
  }
  const Tensor offset = offset_g - sum_rows(from_a * column(center));
  const Tensor da = pointwise(Op::Add, {join(products), offset}, a->dtype);
  return {da, dgain, dbias, {}, {}, reshape(dw, norm.arg(5)->shape)};
}

}  // namespace spotweld
