#include "graph/shape.hpp"

#include <functional>
#include <numeric>

#include "base/check.hpp"

namespace spotweld {

void check_shape(std::string_view who, const Shape& shape, int64_t max_elements) {
  check(length(shape) <= kMaxRank, "{}: rank {} is above the limit of {}", who, shape.size(), kMaxRank);
  int64_t count = 1;
  bool overflows = false;
  for (const int64_t size : shape) {
    check(size > 0, "{}: every size must be positive, got {}", who, shape);
    overflows |= __builtin_mul_overflow(count, size, &count);
  }
  check(!overflows && count <= max_elements, "{}: shape {} has too many elements", who, shape);
}

int64_t product(const Shape& shape, int begin, int end) {
  if (begin >= end) return 1;
  return std::accumulate(shape.begin() + begin, shape.begin() + end, int64_t{1}, std::multiplies{});
}

Shape with_channels(Shape shape, int64_t count) {
  shape.back() = count;
  return shape;
}

Strides canonical_strides(const Shape& shape, Strides strides) {
  for (int axis = 0; axis < std::min(length(shape), length(strides)); ++axis) strides[axis] *= shape[axis] > 1 ? 1 : 0;
  return strides;
}

Strides dense_strides(const Shape& shape) {
  Strides strides(shape.size());
  for (int axis = 0; axis < length(shape); ++axis) {
    strides[axis] = shape[axis] == 1 ? 0 : product(shape, axis + 1, length(shape));
  }
  return strides;
}

bool keeps_apart(const Shape& shape, const Strides& strides) {
  Axes axes = AxisRange{0, length(shape)}.axes();
  std::ranges::sort(axes, {}, [&](int axis) { return strides[axis]; });
  int64_t span = 1;
  for (const int axis : axes) {
    if (shape[axis] > 1 && strides[axis] < span) return false;
    span += strides[axis] * (shape[axis] - 1);
  }
  return true;
}

std::optional<Strides> reshape_strides(const Shape& from, const Strides& strides, const Shape& to) {
  Strides result(to.size());
  int source = length(from);
  int64_t run = 1;  // Evenly spaced elements of the source that no axis has taken yet.
  int64_t stride = 0;
  for (int axis = length(to) - 1; axis >= 0; --axis) {
    if (to[axis] == 1) continue;
    while (run % to[axis] != 0) {
      if (from[--source] == 1) continue;
      if (run == 1) stride = strides[source];
      if (strides[source] != stride * run) return {};
      run *= from[source];
    }
    result[axis] = stride;
    stride *= to[axis];
    run /= to[axis];
  }
  return result;
}

Shape broadcast_shapes(std::string_view who, const Shape& a, const Shape& b) {
  Shape result = a.size() > b.size() ? a : b;
  const Shape& shorter = a.size() > b.size() ? b : a;
  for (int back = 1; back <= length(shorter); ++back) {
    int64_t& size = result.end()[-back];
    const int64_t other = shorter.end()[-back];
    check(size == other || size == 1 || other == 1, "{}: shapes {} and {} do not broadcast", who, a, b);
    size = std::max(size, other);
  }
  return result;
}

int64_t taps(const Window& window) {
  int64_t count = 1;
  for (const WindowAxis& axis : window) count *= axis.size;
  return count;
}

bool is_strided(const Window& window) {
  return std::ranges::any_of(window, [](const WindowAxis& axis) { return axis.stride > 1; });
}

bool is_identity(const Window& window) { return std::ranges::count(window, WindowAxis{}) == length(window); }

Shape slide(std::string_view who, const Shape& image, const Window& window) {
  Shape result = image;
  for (int axis = 0; axis < length(window); ++axis) {
    const WindowAxis& w = window[axis];
    result[axis + 1] = w.outputs(image[axis + 1]);
    check(result[axis + 1] > 0, "{}: a window that spans {} does not fit {} padded elements", who, w.span(),
          image[axis + 1] + w.before + w.after);
  }
  return result;
}

Volume as_volume(const Shape& image, int64_t missing) {
  const auto from_end = [&](int back) { return back < length(image) ? image.end()[-back] : missing; };
  return {image.front(), from_end(4), from_end(3), from_end(2), image.back()};
}

std::array<WindowAxis, 3> as_volume(const Window& window) {
  std::array<WindowAxis, 3> axes;
  std::ranges::copy_backward(window, axes.end());
  return axes;
}

Shape as_planes(const Shape& image) {
  const auto [n, d, h, w, c] = as_volume(image);
  return {n * d, h, w, c};
}

Axes AxisRange::axes() const {
  Axes all(end - begin);
  std::iota(all.begin(), all.end(), begin);
  return all;
}

bool Coordinate::always_inside(const Shape& shape, int64_t extent) const {
  int64_t highest = offset;
  for (int axis = 0; axis < length(shape); ++axis) {
    if (steps[axis] < 0) return false;
    highest += steps[axis] * (shape[axis] - 1);
  }
  return divisor == 1 && offset >= 0 && highest < extent;
}

IndexMap identity_map(int rank) {
  IndexMap map(rank, Coordinate{.steps = std::vector<int64_t>(rank)});
  for (int axis = 0; axis < rank; ++axis) map[axis].steps[axis] = 1;
  return map;
}

}  // namespace spotweld
