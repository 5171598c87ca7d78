#include <limits>

#include "base/check.hpp"
#include "graph/gradient_rules.hpp"
#include "graph/ops.hpp"

namespace spotweld {
namespace {

/// In ceil mode, pads a window so that a last window which starts inside the input fits.
Window pooling_window(const Shape& image, Window window, bool ceil_mode) {
  for (int axis = 0; axis < length(window) && ceil_mode; ++axis) {
    WindowAxis& w = window[axis];
    const int64_t size = image[axis + 1];
    const int64_t last = floor_div(size + w.before + w.after - w.span() + w.stride - 1, w.stride) * w.stride - w.before;
    if (last < size) w.after = std::max(w.after, last + w.span() - size);
  }
  return window;
}

DType average_type(DType dtype) { return is_float(dtype) ? arithmetic(dtype) : DType::Float32; }

/// What an average of x's type divides by: it pools ones over all that counts. Ceil mode's overhang never does.
Tensor divisor(Tensor x, const Shape& image, const Window& window, const Window& padded, bool count_padding) {
  Shape counted = with_channels(image, 1);
  counted[0] = 1;
  Window rest = padded;
  for (int axis = 0; axis < length(window) && count_padding; ++axis) {
    counted[axis + 1] += window[axis].before + window[axis].after;
    rest[axis].before = 0;
    rest[axis].after -= window[axis].after;
  }
  const bool all_count = std::ranges::all_of(rest, [](const WindowAxis& w) { return w.before + w.after == 0; });
  if (all_count) return x.graph->constant(static_cast<double>(taps(window)));
  return sum_pool(x.graph->constant(1, accumulator(x->dtype), counted), rest);
}

/// The tap that each maximum came from.
Tensor argmax(Tensor max_pool) {
  const DType dtype = taps(max_pool->as<Window>()) <= 256 ? DType::UInt8 : DType::Int32;
  return max_pool.graph->add(Op::Second, {max_pool}, max_pool->shape, dtype);
}

/// The element of x that each window chose.
Tensor pick(Tensor x, Tensor position, const Window& window) {
  // Each tap takes ops of its own.
  check(taps(window) <= Graph::kMaxOps, "gradient: that of max_pool_backward takes windows of at most {} taps, got {}",
        Graph::kMaxOps, taps(window));
  Tensor picked = x.graph->constant(0);
  for (int64_t tap = 0; tap < taps(window); ++tap) {
    IndexMap map = identity_map(x.rank());
    for (int64_t rest = tap, axis = length(window); axis > 0; --axis) {
      const WindowAxis& w = window[axis - 1];
      map[axis].steps[axis] = w.stride;
      map[axis].offset = rest % w.size * w.dilation - w.before;
      rest /= w.size;
    }
    const Tensor chosen = pointwise(Op::Equal, {position, x.graph->constant(static_cast<double>(tap))});
    picked = select(chosen, gather(x, position->shape, map), picked);
  }
  return picked;
}

}  // namespace

Tensor sum_pool(Tensor x, const Window& window) {
  return x.graph->add(Op::SumPool, {x}, slide("avg_pool", x->shape, window), accumulator(x->dtype), window);
}

Tensor max_pool(Tensor x, Window window, bool ceil_mode, bool propagate_nan) {
  window = pooling_window(x->shape, window, ceil_mode);
  const Shape shape = slide("max_pool", x->shape, window);
  if (!propagate_nan && is_float(x->dtype)) {
    const Tensor lowest = x.graph->constant(-std::numeric_limits<double>::infinity());
    x = pointwise(Op::Select, {pointwise(Op::Equal, {x, x}), x, lowest}, x->dtype);
  }
  return x.graph->add(Op::MaxPool, {x}, shape, x->dtype, window);
}

Tensor avg_pool(Tensor x, const Window& window, bool ceil_mode, bool count_padding) {
  const Window padded = pooling_window(x->shape, window, ceil_mode);
  const Tensor total = sum_pool(x, padded);
  return pointwise(Op::Div, {total, divisor(x, x->shape, window, padded, count_padding)}, average_type(x->dtype));
}

Tensor max_pool_position(Tensor max_pool) {
  return cast(argmax(max_pool), taps(max_pool->as<Window>()) <= 128 ? DType::Int8 : DType::Int32);
}

Tensor max_pool_backward(Tensor dy, Tensor position, const Window& window, const Shape& shape) {
  return dy.graph->add(Op::MaxPoolGrad, {dy, position}, shape, average_type(dy->dtype), window);
}

Tensor avg_pool_backward(Tensor dy, const Window& window, const Shape& shape, bool count_padding) {
  const Tensor count = divisor(dy, shape, window, window, count_padding);
  const DType dtype = average_type(dy->dtype);
  if (count->op != Op::Constant) return dy.graph->add(Op::SumPoolGrad, {dy / count}, shape, dtype, window);
  // One divisor for all windows can wait for the epilogue, which saves a pass.
  return pointwise(Op::Div, {dy.graph->add(Op::SumPoolGrad, {dy}, shape, accumulator(dtype), window), count}, dtype);
}

Tensor upsample(Tensor x, const std::vector<int64_t>& factors) {
  Window window;
  Shape shape = x->shape;
  for (int axis = 0; axis < length(factors); ++axis) {
    window.push_back({factors[axis], factors[axis]});
    check(factors[axis] < kTooManyElements / shape[axis + 1], "upsample: the result has too many elements");
    shape[axis + 1] *= factors[axis];
  }
  check_shape("upsample", shape);
  return is_identity(window) ? x : x.graph->add(Op::SumPoolGrad, {x}, shape, x->dtype, window);
}

Tensor pooling_gradient(Tensor y, Tensor g) {
  const auto& window = y->as<Window>();
  const Shape& shape = y.arg(0)->shape;
  const DType dtype = average_type(y.arg(0)->dtype);
  if (y->op == Op::MaxPool) return y.graph->add(Op::MaxPoolGrad, {g, argmax(y)}, shape, dtype, window);
  if (y->op == Op::SumPool) return y.graph->add(Op::SumPoolGrad, {retype(g, dtype)}, shape, dtype, window);
  return y->op == Op::MaxPoolGrad ? pick(g, y.arg(1), window) : sum_pool(g, window);
}

}  // namespace spotweld
