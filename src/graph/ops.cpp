#include "graph/ops.hpp"

#include <algorithm>

#include "base/check.hpp"

namespace spotweld {
namespace {

int kind(DType dtype) { return is_float(dtype) ? 2 : dtype == DType::Bool ? 0 : 1; }

DType result_type(Op op, const std::vector<Tensor>& args) {
  if (result_of(op) == Result::Bool) return DType::Bool;
  DType tensors = DType::Bool;
  DType numbers = DType::Bool;
  for (int i = op == Op::Select ? 1 : 0; i < length(args); ++i) {
    const bool is_number = args[i]->op == Op::Scalar || (args[i]->op == Op::Constant && args[i]->shape.empty());
    DType& widest = is_number ? numbers : tensors;
    widest = promote(widest, args[i]->dtype);
  }
  const DType common = kind(numbers) > kind(tensors) ? numbers : tensors;
  return result_of(op) == Result::Float && !is_float(common) ? DType::Float32 : common;
}

}  // namespace

Tensor pointwise(Op op, const std::vector<Tensor>& args, std::optional<DType> dtype) {
  Shape shape;
  for (const Tensor arg : args) shape = broadcast_shapes(name(op), shape, arg->shape);
  return args[0].graph->add(op, args, shape, dtype.value_or(result_type(op, args)));
}

Tensor cast(Tensor x, DType dtype) { return x->dtype == dtype ? x : pointwise(Op::Cast, {x}, dtype); }

Tensor retype(Tensor x, DType dtype) { return x->dtype == dtype ? x : pointwise(Op::Copy, {x}, dtype); }

Tensor unwidened(Tensor x) {
  const bool widens = (x->op == Op::Cast || x->op == Op::Copy) && is_half(x.arg(0)->dtype) && size_of(x->dtype) > 2;
  return widens && is_float(x->dtype) ? x.arg(0) : x;
}

Tensor clamp_backward(Tensor dy, Tensor x, Tensor low, Tensor high) {
  const Tensor inside = pointwise(Op::And, {less_equal(low, x), less_equal(x, high)});
  return select(inside, dy, dy.graph->constant(0, DType::Bool));
}

Tensor reshape(Tensor x, const Shape& shape) {
  check_shape("reshape", shape);
  check(elements(shape) == elements(x->shape), "reshape: {} and {} differ in their number of elements", x->shape,
        shape);
  if (x->op == Op::Reshape) x = x.arg(0);
  return x->shape == shape ? x : x.graph->add(Op::Reshape, {x}, shape, x->dtype);
}

Tensor gather(Tensor x, const Shape& shape, const IndexMap& map) {
  if (shape == x->shape && map == identity_map(x.rank())) return x;
  return x.graph->add(Op::Gather, {x}, shape, x->dtype, map);
}

Tensor transpose(Tensor x, const std::vector<int>& axes) {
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
  Shape shape = x->shape;
  IndexMap map = identity_map(x.rank());
  for (int axis = 0; axis < x.rank(); ++axis) {
    check(std::max(before[axis], after[axis]) < kTooManyElements &&
              std::min(before[axis], after[axis]) > -kTooManyElements,
          "pad: amounts {} and {} are too large", before, after);
    shape[axis] += before[axis] + after[axis];
    map[axis].offset = -before[axis];
    check(shape[axis] > 0, "pad: amounts {} and {} leave nothing of shape {}", before, after, x->shape);
  }
  return gather(x, shape, map);
}

Tensor broadcast_to(Tensor x, const Shape& shape) {
  check_shape("broadcast_to", shape);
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

Tensor stored(Tensor x) { return x.graph->add(Op::Gather, {x}, x->shape, x->dtype, identity_map(x.rank())); }

Tensor gradient(Tensor x, const std::vector<Tensor>& outputs, const std::vector<Tensor>& seeds) {
  check(is_float(x->dtype), "gradient: expected a floating type, got {}", name(x->dtype));
  std::vector<Tensor> args{x};
  for (int i = 0; i < length(outputs); ++i) args.insert(args.end(), {outputs[i], seeds[i]});
  return x.graph->add(Op::Gradient, args, x->shape, arithmetic(x->dtype));
}

}  // namespace spotweld
