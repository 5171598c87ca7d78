// The contractions, pooling and interpolation. Their checks speak of N,C,H,W, or of N,C,W or N,C,D,H,W.
#include <cmath>

#include "api/ops.hpp"
#include "base/check.hpp"

namespace spotweld::api {
namespace {

core::Tensor image(const Value& x) { return arrange(x, channels_last(x.rank())); }
Shape image(const Shape& shape) { return permute(shape, channels_last(length(shape))); }
Value from_image(core::Tensor x) { return from_core(x, channels_last(x.rank())); }

/// The number of its axes behind the channels.
int spatial_rank(const Record& record, const Shape& x) {
  check(x.size() >= 3 && x.size() <= 5, "{}: x must have rank 3, 4 or 5, got shape {}", record.op, x);
  return length(x) - 2;
}

/// One number for each of so many axes. The record may have one for all.
Integers read_each(const Record& record, std::string_view key, int axes) {
  const Integers& values = record.integers(key);
  check(values.size() == 1 || length(values) == axes,
        "{}: the {} must be one number, or one for each of {} axes, got {}", record.op, key, axes, values);
  return values.size() == 1 ? Integers(axes, values[0]) : values;
}

void check_window(std::string_view who, const Window& window) {
  constexpr int64_t kLimit = int64_t{1} << 20;
  for (const WindowAxis& w : window) {
    check(std::min({w.size, w.stride, w.dilation}) > 0 && std::min(w.before, w.after) >= 0,
          "{}: size, stride and dilation must be positive, and padding not negative", who);
    check(std::max({w.size, w.stride, w.dilation, w.before, w.after}) <= kLimit,
          "{}: size, stride, dilation and padding must be at most {}", who, kLimit);
  }
  check(taps(window) <= kLimit * kLimit, "{}: the window has too many elements", who);
}

Window make_window(const Record& record, const Integers& size, const Integers& stride) {
  const int axes = length(size);
  const Integers dilation = record.has("dilation") ? read_each(record, "dilation", axes) : Integers(axes, 1);
  const Integers& padding = record.integers("padding");
  check(padding.size() == 1 || length(padding) == axes || length(padding) == 2 * axes,
        "{}: the padding must be one number, or one or two for each of {} axes, got {}", record.op, axes, padding);
  Window window(axes);
  for (int i = 0; i < axes; ++i) {
    const auto side = [&](int which) { return padding[(2 * i + which) * length(padding) / (2 * axes)]; };
    window[i] = {size[i], stride[i], dilation[i], side(0), side(1)};
  }
  check_window(record.op, window);
  return window;
}

Window conv_window(const Record& record, const Shape& x, const Shape& w) {
  const int axes = spatial_rank(record, x);
  check(w.size() == x.size(), "{}: w must have rank {}, got shape {}", record.op, x.size(), w);
  const int64_t groups = record.integer("groups");
  check(groups > 0 && w[0] % groups == 0, "{}: the {} filters do not fall into {} groups", record.op, w[0], groups);
  check(x[1] % groups == 0 && x[1] / groups == w[1], "{}: x {} and w {} differ in their channels, with groups={}",
        record.op, x, w, groups);
  return make_window(record, {w.begin() + 2, w.end()}, read_each(record, "stride", axes));
}

Window pool_window(const Record& record, const Shape& x) {
  const int axes = spatial_rank(record, x);
  const Integers size = read_each(record, "size", axes);
  Window window =
      make_window(record, size, record.integers("stride").empty() ? size : read_each(record, "stride", axes));
  for (const WindowAxis& w : window) {
    check(std::max(w.before, w.after) < w.span(), "{}: padding of {} and {} leaves a window that spans {} empty",
          record.op, w.before, w.after, w.span());
  }
  return window;
}

/// An operand that must have the shape of the forward op's result.
core::Tensor like_result(const Record& record, std::string_view what, const Value& dy, const Shape& x, int64_t channels,
                         const Window& window) {
  const Shape pixels = slide(record.op, image(x), window);
  Shape expected{x[0], channels};
  expected.insert(expected.end(), pixels.begin() + 1, pixels.end() - 1);
  check(dy.shape == expected, "{}: {} must have shape {}, got {}", record.op, what, expected, dy.shape);
  return image(dy);
}

/// Widens two operands that tensor cores cannot take together to a type that holds both.
std::pair<core::Tensor, core::Tensor> match_types(const Record& record, core::Tensor a, core::Tensor b) {
  const DType left = a->dtype;
  const DType right = b->dtype;
  for (const DType dtype : {left, right}) {
    check(is_float(dtype) || size_of(dtype) == 1, "{}: cast the {} operand to a floating type or to int8 first",
          record.op, name(dtype));
  }
  if ((is_fp8(left) && is_fp8(right)) || (left == DType::Int8 && right == DType::Int8)) return {a, b};
  DType common = accumulator(promote(left, right));
  if (size_of(left) > 1 || size_of(right) > 1) {
    common = promote(size_of(left) > 1 ? left : right, size_of(right) > 1 ? right : left);
  }
  return {cast(a, common), cast(b, common)};
}

core::Tensor max_pool_of(const Call& call) {
  const Record& record = call.record;
  const Window window = pool_window(record, call.x[0].shape);
  return max_pool(image(call.x[0]), window, record.is_set("ceil_mode"), record.flag("propagate_nan"));
}

}  // namespace

Value lower_matmul(const Call& call) {
  const Value& left = call.x[0];
  const Value& right = call.x[1];
  const auto [a, b] =
      match_types(call.record, arrange(left, row_major(left.rank())), arrange(right, row_major(right.rank())));
  const core::Tensor product = matmul(a, b, call.record.is_set("tf32"));
  return from_core(product, row_major(product.rank()));
}

Value lower_linear(const Call& call) {
  const Value& left = call.x[0];
  const Value& right = call.x[1];
  check(left.rank() > 0 && right.rank() == 2 && left.shape.back() == right.shape[1],
        "linear: expected shapes ...,C and K,C, got {} and {}", left.shape, right.shape);
  const auto [x, w] = match_types(call.record, arrange(left, row_major(left.rank())), arrange(right, row_major(2)));
  return from_core(conv(x, w, {}, 1, call.record.is_set("tf32")), row_major(left.rank()));
}

Value lower_conv(const Call& call) {
  const Window window = conv_window(call.record, call.x[0].shape, call.x[1].shape);
  const auto [x, w] = match_types(call.record, image(call.x[0]), image(call.x[1]));
  return from_image(conv(x, w, window, call.record.integer("groups"), call.record.is_set("tf32")));
}

Value lower_dgrad(const Call& call) {
  const Shape& shape = read_shape(call.record);
  const Window window = conv_window(call.record, shape, call.x[1].shape);
  const auto [dy, w] = match_types(
      call.record, like_result(call.record, "dy", call.x[0], shape, call.x[1].shape[0], window), image(call.x[1]));
  return from_image(dgrad(dy, w, window, image(shape), call.record.integer("groups"), call.record.is_set("tf32")));
}

Value lower_wgrad(const Call& call) {
  const Shape& shape = read_shape(call.record);
  const Window window = conv_window(call.record, call.x[1].shape, shape);
  const auto [dy, x] = match_types(
      call.record, like_result(call.record, "dy", call.x[0], call.x[1].shape, shape[0], window), image(call.x[1]));
  return from_image(wgrad(x, dy, window, image(shape), call.record.integer("groups"), call.record.is_set("tf32")));
}

Value lower_max_pool(const Call& call) { return from_image(max_pool_of(call)); }

Value lower_max_pool_index(const Call& call) { return from_image(max_pool_position(max_pool_of(call))); }

Value lower_max_pool_backward(const Call& call) {
  const Shape& shape = read_shape(call.record);
  const Window window = pool_window(call.record, shape);
  const core::Tensor dy = like_result(call.record, "dy", call.x[0], shape, shape[1], window);
  check(!is_float(call.x[1].dtype()), "max_pool_backward: index must have an integer type, got {}",
        name(call.x[1].dtype()));
  const core::Tensor index = like_result(call.record, "index", call.x[1], shape, shape[1], window);
  return from_image(max_pool_backward(dy, index, window, image(shape)));
}

Value lower_avg_pool(const Call& call) {
  const Record& record = call.record;
  const Window window = pool_window(record, call.x[0].shape);
  return from_image(avg_pool(image(call.x[0]), window, record.is_set("ceil_mode"), record.flag("count_padding")));
}

Value lower_avg_pool_backward(const Call& call) {
  const Shape& shape = read_shape(call.record);
  const Window window = pool_window(call.record, shape);
  const core::Tensor dy = like_result(call.record, "dy", call.x[0], shape, shape[1], window);
  return from_image(avg_pool_backward(dy, window, image(shape), call.record.flag("count_padding")));
}

Value lower_upsample(const Call& call) {
  const Value& x = call.x[0];
  const Integers factors = read_each(call.record, "factor", spatial_rank(call.record, x.shape));
  check(std::ranges::min(factors) > 0 && std::ranges::max(factors) <= 1 << 20,
        "upsample: the factor must be from 1 to 2^20, got {}", call.record.integers("factor"));
  const core::Tensor y = upsample(image(x.with(unwidened(x.tensor))), factors);
  check_shape("upsample", y->shape, kMaxElements);
  return from_image(retype(y, x.dtype()));
}

Value lower_interpolate(const Call& call) {
  const Record& record = call.record;
  const Value& x = call.x[0];
  const int axes = spatial_rank(record, x.shape);
  const std::string& mode = record.text("mode");
  const std::string_view linear = std::array{"linear", "bilinear", "trilinear"}[axes - 1];
  const std::array<std::string_view, 4> modes{"nearest", "nearest-exact", linear, "area"};
  if (!contains(modes, mode)) fail("interpolate: the mode must be one of {}, got {}", fmt::join(modes, ", "), mode);
  const Sampling kind = mode == "area" ? Sampling::Area : mode == linear ? Sampling::Linear : Sampling::Nearest;
  const bool aligns = record.flag("align_corners");
  check(!aligns || kind == Sampling::Linear, "interpolate: only {} can align corners, got the mode {}", linear, mode);

  check(is_float(x.dtype()) && !is_fp8(x.dtype()), "interpolate: expected a floating type of 16 bits or more, got {}",
        name(x.dtype()));
  std::vector<Resizing> to(axes);
  for (int axis = 0; axis < axes; ++axis) {
    const int64_t old = x.shape[axis + 2];
    const int64_t size = to[axis].size = read_each(record, "size", axes)[axis];
    check(size > 0 && std::max(old, size) <= kMaxResized, "interpolate: a side must be from 1 to {}, got {} and {}",
          kMaxResized, old, size);
    check(kind != Sampling::Area || (old + 1) * (size + 1) < int64_t{1} << 32,
          "interpolate: sides of {} and {} are too long for areas", old, size);
    const std::string_view key = std::array{"depth_factor", "height_factor", "width_factor"}[3 - axes + axis];
    if (!record.has(key)) continue;
    to[axis].factor = record.number(key);
    check(std::floor(static_cast<double>(old) * record.number(key)) == static_cast<double>(size),
          "interpolate: a factor of {} does not make {} of {}", record.number(key), size, old);
  }
  // Widened behind any transpose, so that the core can read the narrow values.
  const core::Tensor operand = retype(image(x.with(unwidened(x.tensor))), x.dtype());
  const core::Tensor y = interpolate(operand, to, kind, mode != "nearest" && !aligns);
  check_shape("interpolate", y->shape, kMaxElements);
  return from_image(y);
}

}  // namespace spotweld::api
