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
  const auto& [h, w] = resample.axes;
  Shape shape = x->shape;
  shape.end()[-2] = resample.transposed ? w.inputs : w.outputs;
  if (x.rank() > 3) shape.end()[-3] = resample.transposed ? h.inputs : h.outputs;
  if (resample.taps(0) * resample.taps(1) <= kMaxTaps || std::min(resample.taps(0), resample.taps(1)) <= 2)
    return x.graph->add(Op::Resample, {x}, shape, dtype, resample);
  const Resample across{{unchanged(static_cast<int>(x->shape.end()[-3])), w}, resample.transposed};
  const Resample down{{h, unchanged(static_cast<int>(shape.end()[-2]))}, resample.transposed};
  return add_resample(add_resample(x, across, accumulator(dtype)), down, dtype);
}

/// Maps the depth of a volume, as the width of a row in which a whole slice is one pixel.
Tensor resample_depth(Tensor x, const AxisMap& map, DType dtype) {
  if (map.inputs == map.outputs) return x;
  Shape shape = x->shape;
  shape[1] = map.outputs;
  const Tensor row = reshape(x, {shape[0], map.inputs, product(shape, 2, x.rank())});
  return reshape(add_resample(row, {{unchanged(1), map}}, dtype), shape);
}

}  // namespace

double Resample::taps(int axis) const {
  const auto& [sampler, inputs, outputs, scale] = axes[axis];
  const double each = sampler.kind == Sampling::Area ? std::ceil(scale) + 1 : sampler.kind == Sampling::Linear ? 2 : 1;
  return transposed ? each * outputs / inputs : each;
}

Tensor interpolate(Tensor x, const std::vector<Resizing>& to, Sampling kind, bool centered) {
  std::vector<AxisMap> maps;
  std::vector<int64_t> factors;
  Shape shape = x->shape;
  for (int axis = 0; axis < length(to); ++axis) {
    maps.push_back(make_map(x->shape[axis + 1], to[axis], kind, centered, x->dtype));
    factors.push_back(to[axis].size / x->shape[axis + 1]);
    shape[axis + 1] = to[axis].size;
  }
  check_shape("interpolate", shape);
  Tensor y = unwidened(x);
  // A broadcast's gradient is a reduction, which any number of threads can share.
  if (rows(x->shape) == shape[0]) return retype(broadcast_to(y, shape), x->dtype);
  if (std::ranges::all_of(maps, repeats)) return retype(upsample(y, factors), x->dtype);

  const bool copies = kind == Sampling::Nearest;
  if (maps.size() == 3) y = resample_depth(y, maps[0], copies ? y->dtype : accumulator(x->dtype));
  const Resample planes{{maps.size() > 1 ? maps.end()[-2] : unchanged(1), maps.back()}};
  return retype(add_resample(y, planes, copies ? y->dtype : x->dtype), x->dtype);
}

Tensor resampling_gradient(Tensor y, Tensor g) {
  const auto& [axes, transposed] = y->as<Resample>();
  return add_resample(unwidened(g), {axes, !transposed}, y.arg(0)->dtype);
}

}  // namespace spotweld
