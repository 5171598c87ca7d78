#include <cmath>

#include "graph/gradient_rules.hpp"
#include "graph/ops.hpp"

namespace spotweld {
namespace {

/// A thread sums an element's taps one after another. Beyond so many, the axes take a pass each.
constexpr double kMaxTaps = 256;

AxisMap unchanged(int size) { return {.inputs = size, .outputs = size}; }

AxisMap make_map(int64_t inputs, const Resizing& to, Sampling kind, bool centered, DType dtype) {
  AxisMap map{.inputs = static_cast<int>(inputs), .outputs = static_cast<int>(to.size)};
  if (inputs == to.size || inputs == 1)
    return {.inputs = map.inputs, .outputs = map.outputs, .scale = inputs > 1 ? 1.0 : 0.0};

  map.sampler = {kind, centered, kind == Sampling::Linear && dtype == DType::Float64};
  if (kind == Sampling::Linear && !centered) {
    map.scale = map.outputs > 1 ? (map.inputs - 1.0) / (map.outputs - 1.0) : 0;
  } else {
    map.scale = to.factor ? 1 / *to.factor : static_cast<double>(map.inputs) / map.outputs;
  }
  if (!map.sampler.in_fp64) map.scale = static_cast<float>(map.scale);
  return map;
}

/// Whether it repeats each input equally often. A rounded scale may fail to, where the sizes would allow it.
bool repeats(const AxisMap& map) {
  if (map.sampler.kind != Sampling::Nearest || map.outputs % map.inputs != 0) return false;
  const int factor = map.outputs / map.inputs;
  for (int input = 1; input < map.inputs; ++input) {
    if (map.source(input * factor - 1) != input - 1 || map.source(input * factor) != input) return false;
  }
  return true;
}

Tensor add_resample(Tensor x, const Resample& resample, DType dtype) {
  Shape shape = x->shape;
  for (int axis = 0; axis < 2; ++axis)
    shape[axis + 1] = resample.transposed ? resample.axes[axis].inputs : resample.axes[axis].outputs;
  if (resample.taps(0) * resample.taps(1) <= kMaxTaps || std::min(resample.taps(0), resample.taps(1)) <= 2)
    return x.graph->add(Op::Resample, {x}, shape, dtype, resample);
  const auto& [h, w] = resample.axes;
  const Resample across{{unchanged(static_cast<int>(x->shape[1])), w}, resample.transposed};
  const Resample down{{h, unchanged(static_cast<int>(shape[2]))}, resample.transposed};
  return add_resample(add_resample(x, across, accumulator(dtype)), down, dtype);
}

}  // namespace

double Resample::taps(int axis) const {
  const auto& [sampler, inputs, outputs, scale] = axes[axis];
  const double each = sampler.kind == Sampling::Area ? std::ceil(scale) + 1 : sampler.kind == Sampling::Linear ? 2 : 1;
  return transposed ? each * outputs / inputs : each;
}

Tensor interpolate(Tensor x, const std::array<Resizing, 2>& to, Sampling kind, bool centered) {
  const AxisMap h = make_map(x->shape[1], to[0], kind, centered, x->dtype);
  const AxisMap w = make_map(x->shape[2], to[1], kind, centered, x->dtype);
  const Tensor narrow = unwidened(x);
  // A broadcast's gradient is a reduction, which any number of threads can share.
  if (h.inputs == 1 && w.inputs == 1)
    return retype(broadcast_to(narrow, {x->shape[0], h.outputs, w.outputs, x->shape[3]}), x->dtype);
  if (repeats(h) && repeats(w)) return retype(upsample(narrow, {h.outputs / h.inputs, w.outputs / w.inputs}), x->dtype);
  if (kind == Sampling::Nearest) return retype(add_resample(narrow, {{h, w}}, narrow->dtype), x->dtype);
  return add_resample(narrow, {{h, w}}, x->dtype);
}

Tensor resampling_gradient(Tensor y, Tensor g) {
  const auto& [axes, transposed] = y->as<Resample>();
  return add_resample(unwidened(g), {axes, !transposed}, y.arg(0)->dtype);
}

}  // namespace spotweld
