// Every pointwise op: X(enumerator, name, operand count, result, cost, value, gradients).
// - The result's type is a `Result`.
// - The cost is 16 for an add. The Hopper cost models are fitted to these, so a change moves their choice of tiles.
// - The value is an expression of the numbers a, b, c of type Real, which both engines compile. A condition is 0 or 1.
//   It may repeat a call, which the compilers make only once. Each engine has `logistic`, `normal_pdf` and
//   `normal_cdf` besides <math.h>.
// - The gradients, one per operand, are expressions of the tensors a, b, c, the result y and its gradient g. At a kink
//   they are PyTorch 2.11's. pointwise_gradient.cpp has the functions that they call.
// A backward op takes dy, then the operands of its forward op.
#pragma once

// clang-format off
#define SPOTWELD_CLAMP(x, low, high) (low != low || high != high ? low + high : \
                                      (x < low ? low : x) > high ? high : x < low ? low : x)
// The normal distribution's tanh form is a sigmoid of a cubic, which takes just one exp.
#define SPOTWELD_CUBIC(x, k)         (x * (Real(1.5957691216057308) + Real(k * 0.07135481627260025) * x * x))
#define SPOTWELD_PHI_TANH(x)         logistic(SPOTWELD_CUBIC(x, 1))
// tanh(softplus(x)) with one exp. Above 20 it rounds to 1, and the exp would soon overflow.
#define SPOTWELD_MISH_GATE(x)        (x > 20 ? 1 : exp(x) * (exp(x) + 2) / (exp(x) * (exp(x) + 2) + 2))

#define SPOTWELD_POINTWISE_OPS(X)                                                                                      \
  X(Copy,         "copy",          1, Common, 16, a,                          (g))                                     \
  X(Neg,          "neg",           1, Common, 16, -a,                         (-g))                                    \
  X(Abs,          "abs",           1, Common, 16, fabs(a),                    (g * call(Sign, a)))                     \
  X(Sign,         "sign",          1, Common, 26, a > 0 ? 1 : a < 0 ? -1 : 0, (none))                                  \
  X(Floor,        "floor",         1, Common, 16, floor(a),                   (none))                                  \
  X(Ceil,         "ceil",          1, Common, 16, ceil(a),                    (none))                                  \
  X(Reciprocal,   "reciprocal",    1, Float,  16, 1 / a,                      (-g * y * y))                            \
  X(Sqrt,         "sqrt",          1, Float,  16, sqrt(a),                    (g / y * 0.5))                           \
  X(Rsqrt,        "rsqrt",         1, Float,  16, 1 / sqrt(a),                (g * y * y * y * -0.5))                  \
  X(Exp,          "exp",           1, Float,  16, exp(a),                     (g * y))                                 \
  X(Log,          "log",           1, Float,  48, log(a),                     (g / a))                                 \
  X(Sin,          "sin",           1, Float,  48, sin(a),                     (g * call(Cos, a)))                      \
  X(Cos,          "cos",           1, Float,  48, cos(a),                     (-g * call(Sin, a)))                     \
  X(Erf,          "erf",           1, Float,  48, erf(a),                                                              \
                                                  (g * call(Exp, -a * a) * 1.1283791670955126))                        \
  X(Add,          "add",           2, Common, 16, a + b,                      (g, g))                                  \
  X(Sub,          "sub",           2, Common, 16, a - b,                      (g, -g))                                 \
  X(Mul,          "mul",           2, Common, 16, a * b,                      (g * b, g * a))                          \
  X(Div,          "div",           2, Float,  16, a / b,                      (g / b, -g * y / b))                     \
  X(Fmod,         "fmod",          2, Common, 16, fmod(a, b),                 (g, g * (y - a) / b))                    \
  X(Pow,          "pow",           2, Common, 48, pow(a, b),                  (pow_gradients(g, y, a, b)))             \
  X(Minimum,      "minimum",       2, Common, 23, a < b || a != a ? a : b,    (share(g, b, a), share(g, a, b)))        \
  X(Maximum,      "maximum",       2, Common, 23, a > b || a != a ? a : b,    (share(g, a, b), share(g, b, a)))        \
  X(Fma,          "fma",           3, Common, 16, a * b + c,                  (g * b, g * a, g))                       \
  X(Select,       "select",        3, Common, 16, a != 0 ? b : c,                                                      \
                                                  (none, select(a, g, zero), select(a, zero, g)))                      \
  X(Equal,        "equal",         2, Bool,   16, a == b ? 1 : 0,             (none, none))                            \
  X(NotEqual,     "not_equal",     2, Bool,   16, a != b ? 1 : 0,             (none, none))                            \
  X(Less,         "less",          2, Bool,   16, a < b ? 1 : 0,              (none, none))                            \
  X(LessEqual,    "less_equal",    2, Bool,   16, a <= b ? 1 : 0,             (none, none))                            \
  X(Greater,      "greater",       2, Bool,   16, a > b ? 1 : 0,              (none, none))                            \
  X(GreaterEqual, "greater_equal", 2, Bool,   16, a >= b ? 1 : 0,             (none, none))                            \
  X(Not,          "logical_not",   1, Bool,   16, a == 0 ? 1 : 0,             (none))                                  \
  X(And,          "logical_and",   2, Bool,   24, a != 0 && b != 0 ? 1 : 0,   (none, none))                            \
  X(Or,           "logical_or",    2, Bool,   24, a != 0 || b != 0 ? 1 : 0,   (none, none))                            \
  X(Relu,         "relu",          1, Common, 16, a <= 0 ? 0 : a,             (select(less_equal(a, zero), zero, g)))  \
  X(LeakyRelu,    "leaky_relu",    2, Float,  17, a > 0 ? a : a * b,                                                   \
                                                  (if_positive(a, g, g * b), if_positive(a, zero, g * a)))             \
  X(Elu,          "elu",           2, Float,  80, a <= 0 ? b * expm1(a) : a,                                           \
                                                  (call(EluBackward, g, a, b), if_left(a, g * call(Elu, a, 1))))       \
  X(Clamp,        "clamp",         3, Common, 68, SPOTWELD_CLAMP(a, b, c),    (clamp_gradients(g, a, b, c)))           \
  X(Sigmoid,      "sigmoid",       1, Float,  19, logistic(a),                (g * y * (-y + 1)))                      \
  X(Tanh,         "tanh",          1, Float,  16, tanh(a),                    (g * (-y * y + 1)))                      \
  X(Silu,         "silu",          1, Float,  17, a * logistic(a),            (call(SiluBackward, g, a)))              \
  X(Gelu,         "gelu",          1, Float,  63, a * normal_cdf(a),          (call(GeluBackward, g, a)))              \
  X(GeluTanh,     "gelu_tanh",     1, Float,  94, a * SPOTWELD_PHI_TANH(a),   (call(GeluTanhBackward, g, a)))          \
  X(Hardswish,    "hardswish",     1, Float,  61, a * (a <= -3 ? 0 : a < 3 ? a * Real(1.0 / 6) + Real(0.5) : 1),       \
                                                  (call(HardswishBackward, g, a)))                                     \
  X(Softplus,     "softplus",      1, Float,  96, (a > 0 ? a : 0) + log1p(exp(-fabs(a))),                              \
                                                  (call(SoftplusBackward, g, a)))                                      \
  X(Mish,         "mish",          1, Float,  61, a * SPOTWELD_MISH_GATE(a),  (call(MishBackward, g, a)))              \
  X(ReluBackward, "relu_backward", 2, Common, 16,                                                                      \
    b <= 0 ? 0 : a,                                                                                                    \
    (call(ReluBackward, g, b), none))                                                                                  \
  X(LeakyReluBackward, "leaky_relu_backward", 3, Float, 17,                                                            \
    b > 0 ? a : a * c,                                                                                                 \
    (if_positive(b, g, g * c), none, if_positive(b, zero, g * a)))                                                     \
  X(EluBackward, "elu_backward", 3, Float, 34,                                                                         \
    b <= 0 ? a * c * exp(b) : a,                                                                                       \
    (call(EluBackward, g, b, c), if_left(b, g * y), if_left(b, g * call(EluBackward, a, b, 1))))                       \
  X(SigmoidBackward, "sigmoid_backward", 2, Float, 51,                                                                 \
    a * logistic(b) * (1 - logistic(b)),                                                                               \
    (call(SigmoidBackward, g, b), -g * y * call(Tanh, b * 0.5)))                                                       \
  X(TanhBackward, "tanh_backward", 2, Float, 27,                                                                       \
    a * (1 - tanh(b) * tanh(b)),                                                                                       \
    (call(TanhBackward, g, b), g * y * call(Tanh, b) * -2))                                                            \
  X(SiluBackward, "silu_backward", 2, Float, 61,                                                                       \
    a * logistic(b) * (1 + b * (1 - logistic(b))),                                                                     \
    (call(SiluBackward, g, b), g * a * silu_curvature(b)))                                                             \
  X(GeluBackward, "gelu_backward", 2, Float, 122,                                                                      \
    a * (normal_cdf(b) + b * normal_pdf(b)),                                                                           \
    (call(GeluBackward, g, b), g * a * gelu_curvature(b)))                                                             \
  X(GeluTanhBackward, "gelu_tanh_backward", 2, Float, 274,                                                             \
    a * SPOTWELD_PHI_TANH(b) * (1 + (1 - SPOTWELD_PHI_TANH(b)) * SPOTWELD_CUBIC(b, 3)),                                \
    (call(GeluTanhBackward, g, b), g * a * gelu_tanh_curvature(b)))                                                    \
  X(SoftplusBackward, "softplus_backward", 2, Float, 27,                                                               \
    a * logistic(b),                                                                                                   \
    (call(SoftplusBackward, g, b), call(SigmoidBackward, g * a, b)))                                                   \
  X(MishBackward, "mish_backward", 2, Float, 122,                                                                      \
    a * (SPOTWELD_MISH_GATE(b) + b * logistic(b) * (1 + SPOTWELD_MISH_GATE(b)) * 2 / (exp(b) * (exp(b) + 2) + 2)),     \
    (call(MishBackward, g, b), g * a * mish_curvature(b)))                                                             \
  X(HardswishBackward, "hardswish_backward", 2, Float, 61,                                                             \
    b <= -3 ? 0 : b < 3 ? a * (b * Real(1.0 / 3) + Real(0.5)) : a,                                                     \
    (call(HardswishBackward, g, b), g * a * hardswish_curvature(b)))
// clang-format on
