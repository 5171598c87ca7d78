// Evaluates the gradients in pointwise_table.hpp.
#include "graph/gradient_rules.hpp"
#include "graph/ops.hpp"

namespace spotweld {
// A namespace of its own, as some enumerators have the names of types.
namespace table {
namespace {

using enum Op;

/// A pointwise op whose later operands may be numbers.
template <class... Rest>
Tensor call(Op op, Tensor first, Rest... rest) {
  [[maybe_unused]] const auto tensor = [&]<class T>(T operand) {
    if constexpr (std::is_same_v<T, Tensor>) {
      return operand;
    } else {
      return first.graph->constant(operand);
    }
  };
  return pointwise(op, {first, tensor(rest)...});
}

Tensor if_positive(Tensor x, Tensor a, Tensor b) { return select(call(Greater, x, 0), a, b); }

/// `a` where x is not above zero, and zero elsewhere.
Tensor if_left(Tensor x, Tensor a) { return call(Select, call(LessEqual, x, 0), a, 0); }

/// What `a` gets of the gradient of `maximum(a, b)`.
Tensor share(Tensor g, Tensor a, Tensor b) {
  return call(Select, call(Less, a, b), 0, select(call(Equal, a, b), g * 0.5, g));
}

Gradients pow_gradients(Tensor g, Tensor y, Tensor a, Tensor b) {
  const Tensor is_flat = call(And, call(Equal, a, 0), call(GreaterEqual, b, 0));
  return {call(Select, call(Equal, b, 0), 0, g * b * call(Pow, a, b + -1)),
          call(Select, is_flat, 0, g * y * pointwise(Log, {a}, y->dtype))};
}

Gradients clamp_gradients(Tensor g, Tensor x, Tensor low, Tensor high) {
  return {clamp_backward(g, x, low, high), call(Select, call(And, call(Less, x, low), call(Less, low, high)), g, 0),
          call(Select, call(Or, call(Less, high, x), call(Less, high, low)), g, 0)};
}

// Second derivatives. That of a sigmoid is its first, times -tanh(x / 2).

Tensor sigmoid_slope(Tensor x) { return call(SigmoidBackward, x.graph->constant(1), x); }

Tensor silu_curvature(Tensor x) { return sigmoid_slope(x) * (-x * call(Tanh, x * 0.5) + 2); }

Tensor gelu_curvature(Tensor x) { return call(Exp, x * x * -0.5) * (-x * x + 2) * 0.3989422804014327; }

Tensor gelu_tanh_curvature(Tensor x) {
  constexpr double kLinear = 1.5957691216057308;
  constexpr double kCubic = 0.07135481627260025;
  const Tensor cubic = x * (x * x * kCubic + kLinear);
  const Tensor slope = x * x * (3 * kCubic) + kLinear;
  return sigmoid_slope(cubic) * (slope * 2 + x * (x * (6 * kCubic) - slope * slope * call(Tanh, cubic * 0.5)));
}

Tensor mish_curvature(Tensor x) {
  const Tensor gate = call(Tanh, call(Softplus, x));
  const Tensor sigmoid = call(Sigmoid, x);
  return sigmoid * (-gate * gate + 1) * (x * (sigmoid * (gate * -2 + -1) + 1) + 2);
}

Tensor hardswish_curvature(Tensor x) {
  return pointwise(Less, {call(Abs, x), x.graph->constant(3)}, x->dtype) * (1.0 / 3);
}

Gradients evaluate(Tensor y, Tensor g) {
  const Tensor none;
  const Tensor zero = y.graph->constant(0);
  const Tensor a = y.arg(0);
  const Tensor b = arity(y->op) > 1 ? y.arg(1) : none;
  const Tensor c = arity(y->op) > 2 ? y.arg(2) : none;
  switch (y->op) {
#define SPOTWELD_UNPACK(...) __VA_ARGS__
#define SPOTWELD_CASE(op, name, arity, result, cost, value, list) \
  case op:                                                        \
    return {SPOTWELD_UNPACK list};
    SPOTWELD_POINTWISE_OPS(SPOTWELD_CASE)  // NOLINT(bugprone-branch-clone): some ops share a gradient.
    default:
      return {g};  // A cast's.
  }
}

}  // namespace
}  // namespace table

Gradients pointwise_gradients(Tensor y, Tensor g) { return table::evaluate(y, g); }

}  // namespace spotweld
