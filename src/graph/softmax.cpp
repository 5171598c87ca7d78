#include "graph/softmax.hpp"

namespace spotweld {

Tensor softmax(Tensor x, int axis, DType dtype) {
  return x.graph->add(Op::Softmax, {x->dtype == DType::Float32 ? unwidened(x) : x}, x->shape, dtype, Axes{axis});
}

Tensor decompose_softmax(Tensor y) {
  const Tensor x = y.arg(0);
  const Tensor weights = pointwise(Op::Exp, {x - reduce(Reduce::Max, x, y->as<Axes>(), /*keep=*/true)});
  return pointwise(Op::Div, {weights, reduce(Reduce::Sum, weights, y->as<Axes>(), /*keep=*/true)}, y->dtype);
}

Tensor softmax_gradient(Tensor y, Tensor g) {
  const Tensor mean =
      reduce(Reduce::Sum, pointwise(Op::Mul, {g, y}, accumulator(y->dtype)), y->as<Axes>(), /*keep=*/true);
  return pointwise(Op::Mul, {y, g - mean}, y.arg(0)->dtype);
}

}  // namespace spotweld
