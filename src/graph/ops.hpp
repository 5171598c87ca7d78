// The ops of a graph. Each infers its result. src/api checks the operands that a user gives, in the user's axes.
#pragma once

#include <optional>
#include <vector>

#include "graph/graph.hpp"

namespace spotweld {

// Pointwise ops broadcast as NumPy does. Without a `dtype`, the result has the widest type of its operands, and
// fp32 for FP8. Scalars, and constants without a shape, count only where they are of a higher kind (bool, integer,
// floating) than all the others, as numbers do in PyTorch.
//
// Integers are computed in floating point, exactly up to 2^53. An integer, bool or FP8 result is always rounded to its
// type, so integer arithmetic saturates. A wider floating result is rounded only if the planner stores it, and then
// for all its users.

Tensor pointwise(Op op, const std::vector<Tensor>& args, std::optional<DType> dtype = {});
/// Rounds to `dtype`.
Tensor cast(Tensor x, DType dtype);
/// The same value, to be stored as `dtype` if it is stored at all.
Tensor retype(Tensor x, DType dtype);
/// What a value was before it was widened. Reading that gives the same result with fewer bytes.
Tensor unwidened(Tensor x);

inline Tensor operator-(Tensor a) { return pointwise(Op::Neg, {a}); }
inline Tensor operator+(Tensor a, Tensor b) { return pointwise(Op::Add, {a, b}); }
inline Tensor operator-(Tensor a, Tensor b) { return pointwise(Op::Sub, {a, b}); }
inline Tensor operator*(Tensor a, Tensor b) { return pointwise(Op::Mul, {a, b}); }
inline Tensor operator/(Tensor a, Tensor b) { return pointwise(Op::Div, {a, b}); }
inline Tensor operator+(Tensor a, double b) { return a + a.graph->constant(b); }
inline Tensor operator*(Tensor a, double b) { return a * a.graph->constant(b); }
inline Tensor rsqrt(Tensor a) { return pointwise(Op::Rsqrt, {a}); }
inline Tensor relu(Tensor a) { return pointwise(Op::Relu, {a}); }
inline Tensor less_equal(Tensor a, Tensor b) { return pointwise(Op::LessEqual, {a, b}); }
inline Tensor select(Tensor condition, Tensor a, Tensor b) { return pointwise(Op::Select, {condition, a, b}); }
/// The one backward op with too many operands for the table.
Tensor clamp_backward(Tensor dy, Tensor x, Tensor low, Tensor high);

// Views move no data: the kernel that uses one reads through it.

Tensor reshape(Tensor x, const Shape& shape);
Tensor gather(Tensor x, const Shape& shape, const IndexMap& map);
/// Axis `i` of the result is axis `axes[i]` of `x`.
Tensor transpose(Tensor x, const std::vector<int>& axes);
/// Adds zeros, or cuts elements off where an amount is negative.
Tensor pad(Tensor x, const Shape& before, const Shape& after);
Tensor broadcast_to(Tensor x, const Shape& shape);
/// Every `step`-th element of [begin, end) along an axis.
Tensor slice(Tensor x, int axis, int64_t begin, int64_t end, int64_t step = 1);
/// The same value, read from memory. It is then rounded for all its users, and never computed twice.
Tensor stored(Tensor x);

// A concatenation moves no data either, if it can help it: the kernels that compute its pieces write them into place.

/// The pieces have one type, and differ only in their sizes along `axis`.
Tensor concat(const std::vector<Tensor>& pieces, int axis);

/// Where padding comes from: the inside, mirrored at the edge; the edge; or the other end.
enum class Padding : std::uint8_t { Reflect, Replicate, Circular };
Tensor pad(Tensor x, int axis, int64_t before, int64_t after, Padding mode);

// Reductions of floating types give fp32 (fp64 for fp64). The sum of integers is int64, and their extremes keep their
// type; the absolute maximum of int8 is int32.

enum class Reduce : std::uint8_t { Sum, Mean, Max, Min, AbsMax };

/// Of any axes, given in rising order. NaN propagates, and equal extremes share their gradient evenly.
Tensor reduce(Reduce kind, Tensor x, const Axes& axes, bool keep = false);
/// Drops the axes.
Tensor sum(Tensor x, AxisRange axes);
/// The sums in any `shape` that has as many elements. Unlike a reshape, that takes no trip through memory.
Tensor sum(Tensor x, AxisRange axes, const Shape& shape);
/// The sum over all axes but the last.
inline Tensor sum_rows(Tensor x) { return sum(x, {0, x.rank() - 1}); }

struct Moments {
  Tensor mean;
  Tensor variance;  ///< Biased.
};
/// Per channel, without the cancellation that a sum of squares has.
Moments moments(Tensor x);
/// Over any neighbouring axes, in any `shape` that has as many elements.
Moments moments(Tensor x, AxisRange axes, const Shape& shape);
/// A tensor in the shape of a reduction's result, such that it broadcasts over the reduction's operand.
Tensor over_operand(Tensor value, Tensor reduction);

// Contractions. Without a window they are matrix products: `x` may then have any rank, and `w` be K,C.
// The operands have one floating type, which the result takes; or any two FP8 types, for fp32; or int8, for int32.
// `tf32` is the `Term`'s, and means nothing for other types than fp32.

/// A sum of this many int8 products can overflow int32.
constexpr int64_t kInt32Overflows = 1 << 17;

/// x is N,H,W,C and w is K,R,S,C/groups, each with as many axes in the middle as the window has.
Tensor conv(Tensor x, Tensor w, const Window& window = {}, int64_t groups = 1, bool tf32 = false);
/// The gradient of `conv` for an x of `shape`.
Tensor dgrad(Tensor dy, Tensor w, const Window& window, const Shape& shape, int64_t groups = 1, bool tf32 = false);
/// The gradient of `conv` for a w of `shape`, in fp32 (fp64 for fp64). It widens 8-bit operands to fp16.
Tensor wgrad(Tensor x, Tensor dy, const Window& window, const Shape& shape, int64_t groups = 1, bool tf32 = false);
/// a is ...,M,K and b is ...,K,N. The leading axes broadcast.
Tensor matmul(Tensor a, Tensor b, bool tf32 = false);
/// The sum of several results of `conv` or `dgrad`, of one shape and type, as one contraction.
Tensor join(const std::vector<Tensor>& convs);

// Pooling of any type, with PyTorch's meaning of `ceil_mode`.

/// In fp32, or fp64.
Tensor sum_pool(Tensor x, const Window& window);
/// The first of equal values wins, and NaN wins over any number; without `propagate_nan` it counts as -inf.
Tensor max_pool(Tensor x, Window window, bool ceil_mode = false, bool propagate_nan = true);
/// The average of integers or FP8 is fp32.
Tensor avg_pool(Tensor x, const Window& window, bool ceil_mode = false, bool count_padding = true);
/// The tap that each maximum came from, counted along the window's rows: int8, or int32 above 128 taps.
Tensor max_pool_position(Tensor max_pool);
/// The gradients of the two for an x of `shape`. `position` may have any integer type.
Tensor max_pool_backward(Tensor dy, Tensor position, const Window& window, const Shape& shape);
Tensor avg_pool_backward(Tensor dy, const Window& window, const Shape& shape, bool count_padding = true);
/// Repeats each pixel so often along each axis. It is the gradient of a sum over such windows.
Tensor upsample(Tensor x, const std::vector<int64_t>& factors);

/// Up to this size, a position and its inverse in fp32 are less than a pixel off.
constexpr int64_t kMaxResized = int64_t{1} << 20;
/// The new size of an axis. With the factor that gave it, positions follow that and not the ratio of the sizes.
struct Resizing {
  int64_t size = 1;
  std::optional<double> factor;
};
/// As PyTorch's. Nearest sampling that is `centered` is "nearest-exact"; linear sampling that is not aligns
/// the corners. An axis that keeps its size is copied, and one of size 1 repeated.
Tensor interpolate(Tensor x, const std::vector<Resizing>& to, Sampling kind, bool centered);

// Norms work per channel: the other operands are vectors.

Tensor batch_norm(Tensor x, Tensor gain, Tensor bias, double eps);
/// A `batch_norm` over the rows of several ranks, which may have different numbers of them. It makes one all-gather
/// forward, even if nothing uses its results, and one backward if a gradient needs that. Norms make theirs forward in
/// the order of these calls and backward in the reverse, whatever their shapes.
Tensor sync_norm(Tensor x, Tensor gain, Tensor bias, double eps, const Peers& peers);

/// A norm whose statistics are given: eval mode, or frozen. By default the result has the type of `x`.
Tensor frozen_norm(Tensor x, Tensor gain, Tensor bias, Moments statistics, double eps, std::optional<DType> dtype = {});

/// The axes of x before `pixels` count its images, and those behind them its channels. Each image has statistics for
/// each of `groups` equal ranges of channels. The gain and the bias may also have no axes.
Tensor group_norm(Tensor x, AxisRange pixels, int64_t groups, Tensor gain, Tensor bias, double eps, DType dtype);

Tensor softmax(Tensor x, int axis, DType dtype);
/// `softmax(scale * q @ k.T) @ v` for stacks of matrices, of rank 3. Its memory is linear in the queries and the keys.
Tensor attention(Tensor q, Tensor k, Tensor v, double scale);

/// The gradient for `x`, given the gradient `seeds[i]` of each `outputs[i]`. It has the shape and the type of `x`
/// (fp32 for FP8). The planner expands it, once its rewrites have seen the forward graph.
Tensor gradient(Tensor x, const std::vector<Tensor>& outputs, const std::vector<Tensor>& seeds);

}  // namespace spotweld
