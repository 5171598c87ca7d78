// Only the reductions over an image's pixels and one multiply-add touch large tensors, in either direction. Groups
// exist in the small tensors between them.
#include "graph/group_norm.hpp"

#include "graph/gradient_rules.hpp"
#include "graph/norm.hpp"

namespace spotweld {
namespace {

class GroupNorm {
 public:
  explicit GroupNorm(Tensor norm)
      : x_(norm.arg(0)), gain_(norm.arg(1)), bias_(norm.arg(2)), own_{norm.arg(3), norm.arg(4)}, group_(own_) {
    if (has_groups()) {
      // The spread of the channels' means adds to their own, so nothing cancels.
      const Moments between = moments(own_.mean, group_axes(), group_shape());
      group_ = {between.mean, between.variance + group_mean(own_.variance)};
    }
    affine_ = affine(gain_, bias_, group_, norm->number());
  }

  [[nodiscard]] Tensor result(DType dtype) const {
    return pointwise(Op::Fma, {x_, spread(affine_.scale), spread(affine_.shift)}, dtype);
  }

  [[nodiscard]] Gradients gradients(Tensor g) const {
    const auto& [inverse_std, scale, shift] = affine_;
    const Axes& axes = own_.mean->as<Axes>();
    const AxisRange pixels{axes.front(), axes.back() + 1};
    const Tensor centred = sum(g * (x_ - spread(own_.mean)), pixels, own_.mean->shape);
    const Tensor dbias = sum(g, pixels, own_.mean->shape);
    const Tensor dgain = (has_groups() ? centred + dbias * (own_.mean - group_.mean) : centred) * inverse_std;

    const double share = -1 / static_cast<double>(product(x_->shape, pixels.begin, pixels.end));
    const Tensor slope = group_mean(dgain * scale) * inverse_std * share;
    const Tensor offset = group_mean(dbias * scale) * share - slope * group_.mean;
    const Tensor through_statistics = pointwise(Op::Fma, {x_, spread(slope), spread(offset)});
    return {pointwise(Op::Fma, {g, spread(scale), through_statistics}, x_->dtype), sum_to(dgain, gain_->shape),
            sum_to(dbias, bias_->shape)};
  }

 private:
  [[nodiscard]] bool has_groups() const { return own_.mean.rank() == 3; }
  [[nodiscard]] Shape group_shape() const { return with_channels(own_.mean->shape, 1); }
  /// With an axis of size 1 before it, as a sum has it, so that one kernel takes both.
  [[nodiscard]] AxisRange group_axes() const { return {own_.mean->shape[1] == 1 ? 1 : 2, 3}; }

  [[nodiscard]] Tensor group_mean(Tensor small) const {
    if (!has_groups()) return small;
    return sum(small, group_axes(), group_shape()) * (1 / static_cast<double>(channels(small->shape)));
  }

  /// A value for each image and channel, or group, in the shape that broadcasts over x.
  [[nodiscard]] Tensor spread(Tensor small) const {
    // A copy, so that the large kernel loads whole vectors of it.
    if (small->shape != own_.mean->shape) small = pointwise(Op::Copy, {broadcast_to(small, own_.mean->shape)});
    return over_operand(small, own_.mean);
  }

  Tensor x_;
  Tensor gain_;
  Tensor bias_;
  Moments own_;  ///< Of each channel.
  Moments group_;
  Affine affine_;
};

}  // namespace

Tensor group_norm(Tensor x, AxisRange pixels, int64_t groups, Tensor gain, Tensor bias, double eps, DType dtype) {
  x = x->dtype == DType::Float32 ? unwidened(x) : retype(x, arithmetic(x->dtype));
  const int64_t images = product(x->shape, 0, pixels.begin);
  const int64_t width = product(x->shape, pixels.end, x.rank());
  if (images == 1 && pixels.end == x.rank())  // As `moments` would have it.
    return reshape(group_norm(reshape(x, {elements(x->shape), 1}), {0, 1}, 1, gain, bias, eps, dtype), x->shape);
  if (images == 1) pixels.begin = 0;  // Then they are all the rows, which an epilogue can reduce.
  Shape shape = groups == width ? Shape{width} : Shape{groups, width / groups};
  const auto by_group = [&](Tensor vector) {
    vector = retype(vector, accumulator(x->dtype));
    return vector->shape.empty() ? vector : reshape(vector, shape);
  };
  gain = by_group(gain);
  bias = by_group(bias);
  shape.insert(shape.begin(), images);
  // Backward reads x, and computes all else of that size again.
  const Tensor saved = stored(x);
  const Moments own = moments(x, pixels, shape);
  return x.graph->add(Op::GroupNorm, {saved, gain, bias, own.mean, own.variance}, x->shape, dtype, to_number(eps));
}

Tensor decompose_group_norm(Tensor norm) { return GroupNorm(norm).result(norm->dtype); }

std::vector<Tensor> group_norm_gradients(Tensor norm, Tensor g) { return GroupNorm(norm).gradients(g); }

}  // namespace spotweld
