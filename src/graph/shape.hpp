#pragma once

#include <array>
#include <compare>
#include <optional>
#include <string_view>
#include <vector>

#include "base/math.hpp"

namespace spotweld {

/// Sizes in memory order: images are N,H,W,C and filters K,R,S,C, or have one axis more or less in the middle. The last
/// axis holds the channels.
using Shape = std::vector<int64_t>;
/// In elements.
using Strides = std::vector<int64_t>;

constexpr int kMaxRank = 8;
/// No tensor has this many elements, which leaves byte counts and their sums room.
constexpr int64_t kTooManyElements = int64_t{1} << 53;

/// `who` is the op that an error names.
void check_shape(std::string_view who, const Shape& shape, int64_t max_elements = kTooManyElements - 1);

/// The product of the sizes of axes [begin, end).
int64_t product(const Shape& shape, int begin, int end);
inline int64_t elements(const Shape& shape) { return product(shape, 0, length(shape)); }
inline int64_t rows(const Shape& shape) { return product(shape, 0, length(shape) - 1); }
inline int64_t channels(const Shape& shape) { return shape.empty() ? 1 : shape.back(); }
Shape with_channels(Shape shape, int64_t count);

/// An axis of size 1 gets stride 0, so that equal layouts compare equal.
Strides canonical_strides(const Shape& shape, Strides strides);
/// Row-major, and canonical.
Strides dense_strides(const Shape& shape);
/// Whether each axis steps over all that the finer ones cover.
bool keeps_apart(const Shape& shape, const Strides& strides);

/// The strides under which the same memory has the shape `to`, if there are any.
std::optional<Strides> reshape_strides(const Shape& from, const Strides& strides, const Shape& to);
/// NumPy's rule.
Shape broadcast_shapes(std::string_view who, const Shape& a, const Shape& b);

using Axes = std::vector<int>;

/// The axes [begin, end).
struct AxisRange {
  int begin = 0;
  int end = 0;

  [[nodiscard]] Axes axes() const;
  auto operator<=>(const AxisRange&) const = default;
};

/// A sliding window along one axis: tap `r` of output `i` reads input `i * stride + r * dilation - before`.
struct WindowAxis {
  int64_t size = 1;
  int64_t stride = 1;
  int64_t dilation = 1;
  int64_t before = 0;
  int64_t after = 0;

  [[nodiscard]] int64_t span() const { return (size - 1) * dilation + 1; }
  [[nodiscard]] int64_t outputs(int64_t inputs) const {
    return floor_div(inputs + before + after - span(), stride) + 1;
  }
  auto operator<=>(const WindowAxis&) const = default;
};

/// An axis for each of an image's between the first and the channels: one to three. A convolution whose window is empty
/// is a matrix product.
using Window = std::vector<WindowAxis>;

int64_t taps(const Window& window);
bool is_strided(const Window& window);
/// Whether each output reads just the input in its own place.
bool is_identity(const Window& window);
/// The image that a window makes of another. Throws if it does not fit.
Shape slide(std::string_view who, const Shape& image, const Window& window);

/// The sizes or the strides of an image, by name.
struct Volume {
  int64_t n, d, h, w, c;
};
/// A row lacks depth and height, and a plane depth. Those are `missing`.
Volume as_volume(const Shape& image, int64_t missing = 1);
/// Depth, height and width.
std::array<WindowAxis, 3> as_volume(const Window& window);
/// As N,H,W,C, where each slice of a volume is an image of its own.
Shape as_planes(const Shape& image);

/// One coordinate of a source as a function of the reader's index: `(offset + steps . index) / divisor`.
/// The element reads as zero where the division leaves a remainder or the result is outside the source.
struct Coordinate {
  std::vector<int64_t> steps;
  int64_t offset = 0;
  int64_t divisor = 1;
  bool floors = false;  ///< The remainder does not count, so elements repeat.

  /// Whether a mere stride can describe it: every index of `shape` lands on one of `extent` elements, in their order.
  [[nodiscard]] bool always_inside(const Shape& shape, int64_t extent) const;
  auto operator<=>(const Coordinate&) const = default;
};

/// A coordinate for each axis of the source.
using IndexMap = std::vector<Coordinate>;

IndexMap identity_map(int rank);

}  // namespace spotweld
