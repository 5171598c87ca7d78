#pragma once

#include <cstdint>
#include <string_view>

#include "graph/pointwise_table.hpp"

// Every other op: X(enumerator, name). ops.hpp has their operands. `Second` is its operand's second result: the
// variance of `Moments`, or the tap that `MaxPool` chose.
// clang-format off
#define SPOTWELD_OTHER_OPS(X)        \
  X(Input,       "input")            \
  X(Constant,    "constant")         \
  X(Scalar,      "scalar")           \
  X(Index,       "index")            \
  X(Reshape,     "reshape")          \
  X(Gather,      "gather")           \
  X(Concat,      "concat")           \
  X(Sum,         "sum")              \
  X(Max,         "max")              \
  X(Min,         "min")              \
  X(Moments,     "moments")          \
  X(Second,      "second")           \
  X(Conv,        "conv")             \
  X(Wgrad,       "wgrad")            \
  X(MaxPool,     "max_pool")         \
  X(SumPool,     "sum_pool")         \
  X(MaxPoolGrad, "max_pool_grad")    \
  X(SumPoolGrad, "sum_pool_grad")    \
  X(Resample,    "resample")         \
  X(AllGather,   "all_gather")       \
  X(BatchNorm,   "batch_norm")       \
  X(SyncNorm,    "sync_norm")        \
  X(GramNorm,    "gram_norm")        \
  X(GroupNorm,   "group_norm")       \
  X(Softmax,     "softmax")          \
  X(Attention,   "attention")        \
  X(Gradient,    "gradient")
// clang-format on

namespace spotweld {

enum class Op : std::uint8_t {
#define SPOTWELD_ENUMERATOR(op, ...) op,
  SPOTWELD_POINTWISE_OPS(SPOTWELD_ENUMERATOR)
  /// Rounds to the result's type. Other ops with 16 bits or more of floating result round only if it is stored.
  Cast,
  SPOTWELD_OTHER_OPS(SPOTWELD_ENUMERATOR)
#undef SPOTWELD_ENUMERATOR
};

/// The type of a pointwise op's result.
enum class Result : std::uint8_t {
  Common,  ///< That of its operands, promoted.
  Float,   ///< The same, but fp32 for integers.
  Bool,
};

constexpr bool is_pointwise(Op op) { return op <= Op::Cast; }
constexpr bool is_view(Op op) { return op == Op::Reshape || op == Op::Gather; }
constexpr bool is_batch_norm(Op op) { return op == Op::BatchNorm || op == Op::SyncNorm; }
constexpr bool is_reduction(Op op) { return op >= Op::Sum && op <= Op::Moments; }

std::string_view name(Op op);
Op find_pointwise(std::string_view name);
int arity(Op pointwise);
Result result_of(Op pointwise);
/// In adds.
double cost_of(Op pointwise);
/// A pointwise op's value as C++ source, in terms of a, b, c and their type Real.
std::string_view formula(Op pointwise);

}  // namespace spotweld
