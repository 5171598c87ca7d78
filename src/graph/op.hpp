#pragma once

#include <cstdint>
#include <string_view>

// Every pointwise op: X(enumerator, name, operand count, value, gradients).
// The value is an expression of the numbers a, b, c, which both engines compile; a condition is 0 or 1.
// The gradients, one per operand, are expressions of the tensors a, b, c, the result y and its gradient g.
// clang-format off
#define SPOTWELD_POINTWISE_OPS(X)                                                                                   \
  X(Copy,      "copy",       1, a,                      (g))                                                        \
  X(Neg,       "neg",        1, -a,                     (-g))                                                       \
  X(Rsqrt,     "rsqrt",      1, 1 / sqrt(a),            (g * y * y * y * -0.5))                                     \
  X(Relu,      "relu",       1, a <= 0 ? 0 : a,         (select(less_equal(a, zero), zero, g)))                     \
  X(Add,       "add",        2, a + b,                  (g, g))                                                     \
  X(Sub,       "sub",        2, a - b,                  (g, -g))                                                    \
  X(Mul,       "mul",        2, a * b,                  (g * b, g * a))                                             \
  X(Div,       "div",        2, a / b,                  (g / b, -g * y / b))                                        \
  X(LessEqual, "less_equal", 2, a <= b ? 1 : 0,         (none, none))                                               \
  X(Fma,       "fma",        3, a * b + c,              (g * b, g * a, g))                                          \
  X(Select,    "select",     3, a != 0 ? b : c,         (none, select(a, g, zero), select(a, zero, g)))

// Every other op: X(enumerator, name). ops.hpp has their operands.
#define SPOTWELD_OTHER_OPS(X)        \
  X(Input,       "input")            \
  X(Constant,    "constant")         \
  X(Reshape,     "reshape")          \
  X(Gather,      "gather")           \
  X(Sum,         "sum")              \
  X(Moments,     "moments")          \
  X(Second,      "second")           \
  X(Conv,        "conv")             \
  X(Wgrad,       "wgrad")            \
  X(MaxPool,     "max_pool")         \
  X(SumPool,     "sum_pool")         \
  X(MaxPoolGrad, "max_pool_grad")    \
  X(SumPoolGrad, "sum_pool_grad")    \
  X(BatchNorm,   "batch_norm")       \
  X(GramNorm,    "gram_norm")        \
  X(Gradient,    "gradient")
// clang-format on

namespace spotweld {

enum class Op : std::uint8_t {
#define SPOTWELD_ENUMERATOR(op, ...) op,
  SPOTWELD_POINTWISE_OPS(SPOTWELD_ENUMERATOR)
  /// Rounds to the result's type. Every other pointwise op keeps full precision until its result is stored.
  Cast,
  SPOTWELD_OTHER_OPS(SPOTWELD_ENUMERATOR)
#undef SPOTWELD_ENUMERATOR
};

constexpr bool is_pointwise(Op op) { return op <= Op::Cast; }
constexpr bool is_view(Op op) { return op == Op::Reshape || op == Op::Gather; }

std::string_view name(Op op);
Op parse_pointwise(std::string_view text);
int arity(Op pointwise);
/// A pointwise op's value as C++ source, in terms of a, b and c.
std::string_view formula(Op pointwise);

}  // namespace spotweld
