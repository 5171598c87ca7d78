// The contractions, pooling and interpolation. Their checks speak of N,C,H,W.
#include <cmath>

#include "api/ops.hpp"
#include "base/check.hpp"

namespace spotweld::api {
namespace {

Order image_order() { return default_order(4); }

void check_image(const Record& record, std::string_view what, const Shape& shape) {
  check(shape.size() == 4, "{}: {} must have rank 4, got shape {}", record.op, what, shape);
}

core::Tensor image(const Record& record, std::string_view what, const Value& x) {
  check_image(record, what, x.shape);
  return arrange(x, image_order());
}

void check_window(std::string_view who, const Window& window) {
  constexpr int64_t kLimit = int64_t{1} << 20;
  for (const WindowAxis& w : window) {
    check(std::min({w.size, w.stride, w.dilation}) > 0 && std::min(w.before, w.after) >= 0,
          "{}: size, stride and dilation must be positive, and padding not negative", who);
    check(std::max({w.size, w.stride, w.dilation, w.before, w.after}) <= kLimit,
          "{}: size, stride, dilation and padding must be at most {}", who, kLimit);
  }
}

Window make_window(const Record& record, std::array<int64_t, 2> size, std::array<int64_t, 2> stride,
                   std::array<int64_t, 2> dilation) {
  const Integers& padding = record.integers("padding");
  check(padding.size() == 1 || padding.size() == 2 || padding.size() == 4,
        "{}: the padding must be one, two or four numbers, got {}", record.op, padding);
  Window window;
  for (std::size_t i = 0; i < 2; ++i) {
    const auto side = [&](std::size_t which) { return padding[(2 * i + which) * padding.size() / 4]; };
    window[i] = {size[i], stride[i], dilation[i], side(0), side(1)};
  }
  check_window(record.op, window);
  return window;
}

Window conv_window(const Record& record, const Shape& x, const Shape& w) {
  check_image(record, "x", x);
  check_image(record, "w", w);
  const int64_t groups = record.integer("groups");
  check(groups > 0 && w[0] % groups == 0, "{}: the {} filters do not fall into {} groups", record.op, w[0], groups);
  check(x[1] % groups == 0 && x[1] / groups == w[1], "{}: x {} and w {} differ in their channels, with groups={}",
        record.op, x, w, groups);
  return make_window(record, {w[2], w[3]}, read_pair(record, "stride"), read_pair(record, "dilation"));
}

Window pool_window(const Record& record) {
  const auto size = read_pair(record, "size");
  const Window window =
      make_window(record, size, record.integers("stride").empty() ? size : read_pair(record, "stride"),
                  record.has("dilation") ? read_pair(record, "dilation") : std::array<int64_t, 2>{1, 1});
  for (const WindowAxis& w : window) {
    check(std::max(w.before, w.after) < w.span(), "{}: padding of {} and {} leaves a window that spans {} empty",
          record.op, w.before, w.after, w.span());
  }
  return window;
}

bool ceil_mode(const Record& record) { return record.has("ceil_mode") && record.flag("ceil_mode"); }

/// An operand that must have the shape of the forward op's result.
core::Tensor like_result(const Record& record, std::string_view what, const Value& dy, const Shape& x, int64_t channels,
                         const Window& window) {
  const Shape pixels = slide(record.op, permute(x, image_order()), window);
  const Shape expected{x[0], channels, pixels[1], pixels[2]};
  check(dy.shape == expected, "{}: {} must have shape {}, got {}", record.op, what, expected, dy.shape);
  return arrange(dy, image_order());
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
  return max_pool(image(record, "x", call.x[0]), pool_window(record), ceil_mode(record), record.flag("propagate_nan"));
}

}  // namespace

Value lower_matmul(const Call& call) {
  const Value& left = call.x[0];
  const Value& right = call.x[1];
  const auto [a, b] =
      match_types(call.record, arrange(left, row_major(left.rank())), arrange(right, row_major(right.rank())));
  const core::Tensor product = matmul(a, b);
  return from_core(product, row_major(product.rank()));
}

Value lower_linear(const Call& call) {
  const Value& left = call.x[0];
  const Value& right = call.x[1];
  check(left.rank() > 0 && right.rank() == 2 && left.shape.back() == right.shape[1],
        "linear: expected shapes ...,C and K,C, got {} and {}", left.shape, right.shape);
  const auto [x, w] = match_types(call.record, arrange(left, row_major(left.rank())), arrange(right, row_major(2)));
  return from_core(conv(x, w), row_major(left.rank()));
}

Value lower_conv(const Call& call) {
  const Window window = conv_window(call.record, call.x[0].shape, call.x[1].shape);
  const auto [x, w] = match_types(call.record, arrange(call.x[0], image_order()), arrange(call.x[1], image_order()));
  return from_core(conv(x, w, window, call.record.integer("groups")), image_order());
}

Value lower_dgrad(const Call& call) {
  const Shape& shape = read_shape(call.record);
  const Window window = conv_window(call.record, shape, call.x[1].shape);
  const auto [dy, w] =
      match_types(call.record, like_result(call.record, "dy", call.x[0], shape, call.x[1].shape[0], window),
                  arrange(call.x[1], image_order()));
  return from_core(dgrad(dy, w, window, permute(shape, image_order()), call.record.integer("groups")), image_order());
}

Value lower_wgrad(const Call& call) {
  const Shape& shape = read_shape(call.record);
  const Window window = conv_window(call.record, call.x[1].shape, shape);
  const auto [dy, x] =
      match_types(call.record, like_result(call.record, "dy", call.x[0], call.x[1].shape, shape[0], window),
                  arrange(call.x[1], image_order()));
  return from_core(wgrad(x, dy, window, permute(shape, image_order()), call.record.integer("groups")), image_order());
}

Value lower_max_pool(const Call& call) { return from_core(max_pool_of(call), image_order()); }

Value lower_max_pool_index(const Call& call) { return from_core(max_pool_position(max_pool_of(call)), image_order()); }

Value lower_max_pool_backward(const Call& call) {
  const Shape& shape = read_shape(call.record);
  check_image(call.record, "x", shape);
  const Window window = pool_window(call.record);
  const core::Tensor dy = like_result(call.record, "dy", call.x[0], shape, shape[1], window);
  check(!is_float(call.x[1].dtype()), "max_pool_backward: index must have an integer type, got {}",
        name(call.x[1].dtype()));
  const core::Tensor index = like_result(call.record, "index", call.x[1], shape, shape[1], window);
  return from_core(max_pool_backward(dy, index, window, permute(shape, image_order())), image_order());
}

Value lower_avg_pool(const Call& call) {
  const Record& record = call.record;
  return from_core(
      avg_pool(image(record, "x", call.x[0]), pool_window(record), ceil_mode(record), record.flag("count_padding")),
      image_order());
}

Value lower_avg_pool_backward(const Call& call) {
  const Shape& shape = read_shape(call.record);
  check_image(call.record, "x", shape);
  const Window window = pool_window(call.record);
  const core::Tensor dy = like_result(call.record, "dy", call.x[0], shape, shape[1], window);
  return from_core(avg_pool_backward(dy, window, permute(shape, image_order()), call.record.flag("count_padding")),
                   image_order());
}

Value lower_interpolate(const Call& call) {
  const Record& record = call.record;
  const Value& x = call.x[0];
  const std::string& mode = record.text("mode");
  constexpr std::array<std::string_view, 4> kModes{"nearest", "nearest-exact", "bilinear", "area"};
  if (!contains(kModes, mode)) fail("interpolate: the mode must be one of {}, got {}", fmt::join(kModes, ", "), mode);
  const Sampling kind = mode == "area" ? Sampling::Area : mode == "bilinear" ? Sampling::Linear : Sampling::Nearest;
  const bool aligns = record.flag("align_corners");
  check(!aligns || kind == Sampling::Linear, "interpolate: only bilinear can align corners, got the mode {}", mode);

  check_image(record, "x", x.shape);
  check(is_float(x.dtype()) && !is_fp8(x.dtype()), "interpolate: expected a floating type of 16 bits or more, got {}",
        name(x.dtype()));
  std::array<Resizing, 2> to;
  for (int axis = 0; axis < 2; ++axis) {
    const int64_t old = x.shape[axis + 2];
    const int64_t size = to[axis].size = read_pair(record, "size")[axis];
    check(size > 0 && std::max(old, size) <= kMaxResized, "interpolate: a side must be from 1 to {}, got {} and {}",
          kMaxResized, old, size);
    check(kind != Sampling::Area || (old + 1) * (size + 1) < int64_t{1} << 32,
          "interpolate: sides of {} and {} are too long for areas", old, size);
    const std::string_view key = axis == 0 ? "height_factor" : "width_factor";
    if (!record.has(key)) continue;
    to[axis].factor = record.number(key);
    check(std::floor(static_cast<double>(old) * record.number(key)) == static_cast<double>(size),
          "interpolate: a factor of {} does not make {} of {}", record.number(key), size, old);
  }
  // Widened behind any transpose, so that the core can read the narrow values.
  const core::Tensor operand = retype(arrange(x.with(unwidened(x.tensor)), default_order(4)), x.dtype());
  const core::Tensor y = interpolate(operand, to, kind, mode != "nearest" && !aligns);
  check_shape("interpolate", y->shape, kMaxElements);
  return from_core(y, image_order());
}

}  // namespace spotweld::api
