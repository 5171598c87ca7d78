#include "graph/gram.hpp"

#include "graph/balance.hpp"
#include "graph/norm.hpp"

namespace spotweld {
namespace {

Tensor column(Tensor vector) { return reshape(vector, {channels(vector->shape), 1}); }
Tensor flip(Tensor matrix) { return transpose(matrix, {1, 0}); }

/// In TF32 both operands are rounded beforehand. All sums then see the same values, as they do in 16 bits.
struct Factors {
  Factors(Tensor a, Tensor w, bool tf32) : a(tf32 ? to_tf32(a) : a), w(tf32 ? to_tf32(w) : w), tf32(tf32) {}
  explicit Factors(Tensor norm) : Factors(norm.arg(0), norm.arg(5), norm->args.size() > 6) {}

  Tensor a;
  Tensor w;
  bool tf32;  ///< Of the products that have as many rows as a. The small ones are exact.
};

/// The small fp32 matrices that forward and backward share; the graph builds each only once. They are C by K, so
/// that sums over C run down columns, as they do in any other kernel.
struct Algebra {
  explicit Algebra(const Factors& factors) : per_row(1 / static_cast<double>(rows(factors.a->shape))) {
    const auto& [a, filter, tf32] = factors;
    const int64_t narrow = channels(a->shape);
    w = retype(flip(reshape(filter, {filter->shape[0], narrow})), accumulator(a->dtype));
    center = sum_rows(a) * per_row;
    const Tensor covariance = wgrad(a, a, {}, {narrow, narrow}, 1, tf32) * per_row - column(center) * center;
    spread = dgrad(covariance, w, {}, w->shape);
  }

  double per_row;
  Tensor w;
  Tensor center;  ///< The mean of a.
  Tensor spread;  ///< The covariance of a, times w.
};

Tensor scaled_weights(Tensor norm, const Algebra& algebra) { return algebra.w * affine(norm).scale; }

}  // namespace

Moments gram_moments(Tensor a, Tensor w, bool tf32) {
  const Algebra algebra(Factors(a, w, tf32));
  const Tensor variance = sum_rows(algebra.spread * algebra.w);
  // Rounding can leave a constant channel's variance just below zero.
  return {sum_rows(algebra.w * column(algebra.center)), relu(variance)};
}

Tensor gram_norm(Tensor a, Tensor w, Tensor gain, Tensor bias, double eps, bool tf32) {
  const auto [mean, variance] = gram_moments(a, w, tf32);
  const Shape shape = with_channels(a->shape, w->shape[0]);
  std::vector<Tensor> operands{a, gain, bias, mean, variance, w};
  if (tf32) operands.push_back(a.graph->constant(1));
  return a.graph->add(Op::GramNorm, operands, shape, a->dtype, to_number(eps));
}

Tensor decompose_gram_norm(Tensor norm) {
  const auto [inverse_std, scale, shift] = affine(norm);
  const auto [a, w, tf32] = Factors(norm);
  return pointwise(Op::Fma, {conv(a, w, {}, 1, tf32), scale, shift}, norm->dtype);
}

Tensor add_gram_norms(Tensor first, Tensor second, DType dtype) {
  const auto algebra_of = [](Tensor norm) { return Algebra(Factors(norm)); };
  const auto filter_of = [&](Tensor norm) { return Balance::Filter{scaled_weights(norm, algebra_of(norm)), 1}; };
  const Balance balance({filter_of(first), filter_of(second)}, first->dtype, Factors(first).tf32);
  const auto product = [&](Tensor norm) {
    const auto [a, w, tf32] = Factors(norm);
    return dgrad(a, balance.operand(filter_of(norm)), {}, norm->shape, 1, tf32);
  };
  // From the rounded weights, so that each norm's mean is still its bias.
  const auto shift = [&](Tensor norm) {
    return norm.arg(2) - sum_rows(balance.rounded(filter_of(norm)) * column(algebra_of(norm).center));
  };
  const Tensor first_shift = shift(first);
  return balance.sum({product(first), product(second)}, first_shift + shift(second), dtype);
}

std::vector<Tensor> gram_norm_gradients(Tensor norm, Tensor g) {
  const Factors factors(norm);
  const auto& [a, weights, tf32] = factors;
  const Tensor mean = norm.arg(3);
  const Algebra algebra(factors);
  const auto& [per_row, w, center, spread] = algebra;
  const auto [inverse_std, scale, shift] = affine(norm);

  const Tensor dbias = sum_rows(g);
  const Tensor cross = wgrad(g, a, {}, w->shape, 1, tf32);
  const Tensor dgain = (sum_rows(cross * w) - mean * dbias) * inverse_std;
  const Tensor slope = -(scale * inverse_std * dgain);
  const Tensor dw = column(scale) * (flip(cross) - column(dbias) * center) + column(slope) * flip(spread);

  // da = g @ from_g + a @ from_a + offset. The offset comes from the rounded matrices, so that da sums to zero.
  const Tensor filter = retype(reshape(weights, dw->shape), w->dtype);
  const Balance::Filter from_g{scaled_weights(norm, algebra), 0};
  const Balance::Filter from_a{wgrad(filter * column(slope), filter, {}, {w->shape[0], w->shape[0]}) * per_row, 1};
  const Balance balance({from_g, from_a}, a->dtype, tf32);
  const Tensor offset_g = sum(balance.rounded(from_g) * dbias, {1, 2}) * -per_row;
  std::vector<Tensor> products{conv(g, balance.operand(from_g), {}, 1, tf32),
                               dgrad(a, balance.operand(from_a), {}, a->shape, 1, tf32)};
  Tensor rounded = balance.rounded(from_a);
  if (is_half(a->dtype) || tf32) {
    // Its terms cancel where w is blind to most of a, so it takes two rounded operands.
    const Balance::Filter rest{from_a.exact - rounded, 1};
    products.push_back(dgrad(a, balance.operand(rest), {}, a->shape, 1, tf32));
    rounded = pointwise(Op::Add, {rounded, balance.rounded(rest)}, w->dtype);
  }
  const Tensor da = balance.sum(products, offset_g - sum_rows(rounded * column(center)), a->dtype);
  std::vector<Tensor> gradients{da, dgain, dbias, {}, {}, reshape(dw, weights->shape)};
  gradients.resize(norm->args.size());
  return gradients;
}

}  // namespace spotweld
