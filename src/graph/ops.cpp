#include "graph/ops.hpp"

#include <algorithm>
#include <numeric>

#include "base/check.hpp"

namespace spotweld {
namespace {

Shape broadcast_shapes(std::string_view who, const Shape& a, const Shape& b) {
  Shape result = a.size() > b.size() ? a : b;
  const Shape& shorter = a.size() > b.size() ? b : a;
  for (int back = 1; back <= length(shorter); ++back) {
    int64_t& size = result.end()[-back];
    const int64_t other = shorter.end()[-back];
    check(size == other || size == 1 || other == 1, "{}: shapes {} and {} do not broadcast", who, a, b);
    size = std::max(size, other);
  }
  return result;
}

DType result_type(Op op, const std::vector<Tensor>& args) {
  if (op == Op::LessEqual) return DType::Bool;
  std::optional<DType> widest;
  for (int i = op == Op::Select ? 1 : 0; i < length(args); ++i) {
    if (args[i]->op == Op::Constant && args[i]->shape.empty()) continue;
    widest = promote(widest.value_or(args[i]->dtype), args[i]->dtype);
  }
  if (op == Op::Div || op == Op::Rsqrt) return widest && is_float(*widest) ? *widest : DType::Float32;
  return widest.value_or(DType::Float32);
}

Shape without(Shape shape, AxisRange axes) {
  shape.erase(shape.begin() + axes.begin, shape.begin() + axes.end);
  return shape;
}

}  // namespace

Tensor pointwise(Op op, const std::vector<Tensor>& args, std::optional<DType> dtype) {
  check(length(args) == arity(op), "{}: expected {} operands, got {}", name(op), arity(op), args.size());
  Shape shape;
  for (const Tensor arg : args) shape = broadcast_shapes(name(op), shape, arg->shape);
  return args[0].graph->add(op, args, shape, dtype.value_or(result_type(op, args)));
}

Tensor cast(Tensor x, DType dtype) { return x->dtype == dtype ? x : pointwise(Op::Cast, {x}, dtype); }

Tensor retype(Tensor x, DType dtype) { return x->dtype == dtype ? x : pointwise(Op::Copy, {x}, dtype); }

Tensor reshape(Tensor x, const Shape& shape) {
  check(elements(shape) == elements(x->shape), "reshape: {} and {} differ in their number of elements", x->shape, shape);
  if (x->op == Op::Reshape) x = x.arg(0);
  return x->shape == shape ? x : x.graph->add(Op::Reshape, {x}, shape, x->dtype);
}

Tensor gather(Tensor x, const Shape& shape, const IndexMap& map) {
  if (shape == x->shape && map == identity_map(x.rank())) return x;
  return x.graph->add(Op::Gather, {x}, shape, x->dtype, map);
}

Tensor transpose(Tensor x, const std::vector<int>& axes) {
  std::vector<int> all(x.rank());
  std::iota(all.begin(), all.end(), 0);
  check(std::ranges::is_permutation(axes, all), "transpose: {} is not an order of {} axes", axes, x.rank());
  const IndexMap identity = identity_map(x.rank());
  Shape shape;
  IndexMap map(x.rank());
  std::vector<int> moved;
  for (int axis = 0; axis < x.rank(); ++axis) {
    shape.push_back(x->shape[axes[axis]]);
    map[axes[axis]] = identity[axis];
    if (shape.back() > 1) moved.push_back(axes[axis]);
  }
  return std::ranges::is_sorted(moved) ? reshape(x, shape) : gather(x, shape, map);
}

Tensor pad(Tensor x, const Shape& before, const Shape& after) {
  check(length(before) == x.rank() && length(after) == x.rank(), "pad: expected {} amounts on each side, got {} and {}",
        x.rank(), before, after);
  Shape shape = x->shape;
  IndexMap map = identity_map(x.rank());
  for (int axis = 0; axis < x.rank(); ++axis) {
    shape[axis] += before[axis] + after[axis];
    map[axis].offset = -before[axis];
    check(shape[axis] > 0, "pad: amounts {} and {} leave nothing of shape {}", before, after, x->shape);
  }
  return gather(x, shape, map);
}

Tensor broadcast_to(Tensor x, const Shape& shape) {
  check(broadcast_shapes("broadcast_to", x->shape, shape) == shape, "broadcast_to: {} is larger than {}", x->shape,
        shape);
  if (x->shape == shape) return x;
  IndexMap map = identity_map(length(shape));
  map.erase(map.begin(), map.end() - x.rank());
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (x->shape[axis] == 1) std::ranges::fill(map[axis].steps, 0);
  }
  return gather(x, shape, map);
}

Tensor sum(Tensor x, AxisRange axes) {
  check(0 <= axes.begin && axes.begin <= axes.end && axes.end <= x.rank(), "sum: shape {} has no axes [{}, {})",
        x->shape, axes.begin, axes.end);
  if (axes.begin == axes.end) return retype(x, accumulator(x->dtype));
  return x.graph->add(Op::Sum, {x}, without(x->shape, axes), accumulator(x->dtype), axes);
}

Tensor mean(Tensor x, AxisRange axes) {
  check(is_float(x->dtype), "mean: expected a floating type, got {}", name(x->dtype));
  const Tensor total = sum(x, axes);
  Shape kept = x->shape;
  std::fill(kept.begin() + axes.begin, kept.begin() + axes.end, 1);
  const auto count = static_cast<double>(product(x->shape, axes.begin, axes.end));
  return reshape(retype(total * (1 / count), x->dtype), kept);
}

Moments moments(Tensor x) {
  check(x.rank() >= 2, "moments: expected rows of channels, got shape {}", x->shape);
  const AxisRange axes{0, x.rank() - 1};
  const Tensor mean = x.graph->add(Op::Moments, {x}, without(x->shape, axes), accumulator(x->dtype), axes);
  return {mean, x.graph->add(Op::Second, {mean}, mean->shape, mean->dtype)};
}

Tensor gradient(Tensor x, const std::vector<Tensor>& outputs, const std::vector<Tensor>& seeds) {
  check(is_float(x->dtype), "gradient: expected a floating type, got {}", name(x->dtype));
  check(outputs.size() == seeds.size(), "gradient: got {} outputs but {} seeds", outputs.size(), seeds.size());
  std::vector<Tensor> args{x};
  for (int i = 0; i < length(outputs); ++i) {
    check(outputs[i]->shape == seeds[i]->shape, "gradient: seed {} must have shape {}, got {}", i, outputs[i]->shape,
          seeds[i]->shape);
    args.insert(args.end(), {outputs[i], seeds[i]});
  }
  return x.graph->add(Op::Gradient, args, x->shape, x->dtype);
}

}  // namespace spotweld
