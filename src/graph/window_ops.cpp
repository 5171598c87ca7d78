// The ops that slide a window: contractions and pooling.
#include "base/check.hpp"
#include "graph/ops.hpp"

namespace spotweld {
namespace {

/// The N,P,Q,C that a window makes of N,H,W,C.
Shape slide(std::string_view who, const Shape& image, const Window& window) {
  check(image.size() == 4, "{}: expected an N,H,W,C tensor, got shape {}", who, image);
  constexpr int64_t kLimit = int64_t{1} << 20;
  Shape result = image;
  for (int axis = 0; axis < 2; ++axis) {
    const WindowAxis& w = window[axis];
    check(std::min({w.size, w.stride, w.dilation}) > 0 && std::min(w.before, w.after) >= 0,
          "{}: size, stride and dilation must be positive, and padding not negative", who);
    check(std::max({w.size, w.stride, w.dilation, w.before, w.after}) <= kLimit,
          "{}: size, stride, dilation and padding must be at most {}", who, kLimit);
    result[axis + 1] = w.outputs(image[axis + 1]);
    check(result[axis + 1] > 0, "{}: a window that spans {} does not fit {} padded elements", who, w.span(),
          image[axis + 1] + w.before + w.after);
  }
  return result;
}

Shape conv_shape(std::string_view who, const Shape& x, const Shape& w, const Window& window) {
  const bool is_matrix = window == Window{};
  check(w.size() == 4 || (is_matrix && w.size() == 2), "{}: expected a K,R,S,C filter, got shape {}", who, w);
  check(w.size() == 2 || (w[1] == window[0].size && w[2] == window[1].size),
        "{}: the filter has shape {} but the window is {}x{}", who, w, window[0].size, window[1].size);
  check(!x.empty() && x.back() == w.back(), "{}: the input {} and the filter {} differ in their channels", who, x, w);
  return with_channels(is_matrix ? x : slide(who, x, window), w[0]);
}

void check_types(std::string_view who, Tensor a, Tensor b) {
  check(a->dtype == b->dtype && is_float(a->dtype), "{}: expected two operands of one floating type, got {} and {}",
        who, name(a->dtype), name(b->dtype));
}

void check_dy(std::string_view who, Tensor dy, const Shape& expected) {
  check(dy->shape == expected, "{}: the output's gradient must have shape {}, got {}", who, expected, dy->shape);
}

/// Checks a pooling window. In ceil mode, pads it so that a last window which starts inside the input fits.
Window pooling_window(std::string_view who, Tensor x, Window window, bool ceil_mode) {
  check(is_float(x->dtype), "{}: expected a floating type, got {}", who, name(x->dtype));
  check(x.rank() == 4, "{}: expected an N,H,W,C tensor, got shape {}", who, x->shape);
  for (int axis = 0; axis < 2; ++axis) {
    WindowAxis& w = window[axis];
    check(std::max(w.before, w.after) < w.span(), "{}: padding of {} and {} leaves a window that spans {} empty", who,
          w.before, w.after, w.span());
    if (!ceil_mode || w.stride < 1) continue;
    const int64_t size = x->shape[axis + 1];
    const int64_t last = floor_div(size + w.before + w.after - w.span() + w.stride - 1, w.stride) * w.stride - w.before;
    if (last < size) w.after = std::max(w.after, last + w.span() - size);
  }
  return window;
}

Tensor pool(Op op, std::string_view who, Tensor x, const Window& window, DType dtype) {
  return x.graph->add(op, {x}, slide(who, x->shape, window), dtype, window);
}

}  // namespace

Tensor conv(Tensor x, Tensor w, const Window& window) {
  check_types("conv", x, w);
  const Shape shape = conv_shape("conv", x->shape, w->shape, window);
  return x.graph->add(Op::Conv, {x, w}, shape, x->dtype, std::vector<Term>{{window, false}});
}

Tensor dgrad(Tensor dy, Tensor w, const Window& window, const Shape& shape) {
  check_types("dgrad", dy, w);
  check_dy("dgrad", dy, conv_shape("dgrad", shape, w->shape, window));
  return dy.graph->add(Op::Conv, {dy, w}, shape, dy->dtype, std::vector<Term>{{window, true}});
}

Tensor wgrad(Tensor x, Tensor dy, const Window& window, const Shape& shape) {
  check_types("wgrad", x, dy);
  check_dy("wgrad", dy, conv_shape("wgrad", x->shape, shape, window));
  return x.graph->add(Op::Wgrad, {x, dy}, shape, accumulator(x->dtype), window);
}

Tensor join(const std::vector<Tensor>& convs) {
  std::vector<Tensor> args;
  std::vector<Term> terms;
  for (const Tensor conv : convs) {
    for (int i = 0; i < length(conv->args); ++i) args.push_back(conv.arg(i));
    for (const Term& term : conv->as<std::vector<Term>>()) terms.push_back(term);
  }
  return convs[0].graph->add(Op::Conv, args, convs[0]->shape, convs[0]->dtype, terms);
}

Tensor max_pool(Tensor x, Window window, bool ceil_mode) {
  return pool(Op::MaxPool, "max_pool", x, pooling_window("max_pool", x, window, ceil_mode), x->dtype);
}

Tensor avg_pool(Tensor x, const Window& window, bool ceil_mode, bool count_padding) {
  const Window padded = pooling_window("avg_pool", x, window, ceil_mode);
  const DType wide = accumulator(x->dtype);
  const Tensor total = pool(Op::SumPool, "avg_pool", x, padded, wide);

  // The divisor pools ones over all that counts. Ceil mode's overhang never does.
  Shape counted{1, x->shape[1], x->shape[2], 1};
  Window rest = padded;
  for (int axis = 0; axis < 2 && count_padding; ++axis) {
    counted[axis + 1] += window[axis].before + window[axis].after;
    rest[axis].before = 0;
    rest[axis].after -= window[axis].after;
  }
  const bool all_count = rest[0].before + rest[0].after + rest[1].before + rest[1].after == 0;
  const Tensor count = all_count ? x.graph->constant(static_cast<double>(taps(window)))
                                 : pool(Op::SumPool, "avg_pool", x.graph->constant(1, wide, counted), rest, wide);
  return pointwise(Op::Div, {total, count}, x->dtype);
}

Tensor argmax(Tensor max_pool) {
  const DType dtype = taps(max_pool->as<Window>()) <= 256 ? DType::UInt8 : DType::Int32;
  return max_pool.graph->add(Op::Second, {max_pool}, max_pool->shape, dtype);
}

}  // namespace spotweld
