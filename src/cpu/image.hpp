// A core's operand, read by pixels or as the matrix of a window's patches (im2col).
#pragma once

#include <algorithm>
#include <optional>

#include "cpu/buffers.hpp"
#include "cpu/matmul.hpp"
#include "cpu/tiling.hpp"
#include "cpu/window.hpp"

namespace spotweld::cpu {

/// One of `count` equal parts of an operand, along an axis.
inline Operand part_of(Operand operand, int axis, int64_t index, int64_t count) {
  operand.shape[axis] /= count;
  operand.access.offset += index * operand.shape[axis] * operand.access.strides[axis];
  return operand;
}
inline Operand group_of(const Operand& x, int64_t group, int64_t groups) {
  return part_of(x, length(x.shape) - 1, group, groups);
}

struct Image {
  Volume shape;
  Volume strides;
  int64_t origin;
  Array array;

  Image(const Operand& operand, const Buffers& buffers)
      : shape(as_volume(operand.shape)),
        strides(as_volume(operand.access.strides, 0)),
        origin(operand.access.offset),
        array(buffers[operand.access.buffer]) {}

  [[nodiscard]] int64_t offset(Pixel p) const {
    return origin + p.n * strides.n + p.d * strides.d + p.h * strides.h + p.w * strides.w;
  }
  template <class T>
  void read(Pixel p, Range channels, T* values) const {
    array.read(offset(p) + channels.begin, 1, channels.size(), values);
  }
};

/// A matrix with a row for each pixel of a window's output, and a column for each of its taps and channels.
class Patches {
 public:
  Patches(const Image& image, const Window& window, const Shape& output)
      : image_(image), window_(window), output_(window.empty() ? image.shape : as_volume(output)) {}

  /// The image itself, with a row for each pixel.
  explicit Patches(const Image& image) : Patches(image, {}, {}) {}

  /// A filter is K images of one patch each.
  static Patches of_filter(const Image& w) { return {w, {WindowAxis{.size = w.shape.w}}, {w.shape.n, 1, 0}}; }

  [[nodiscard]] int64_t columns() const { return taps(window_) * image_.shape.c; }

  /// A tile: in place if memory already holds it as a matrix of `T`, or else gathered into `scratch`.
  template <class T>
  Matrix<const T> read(const Tile& tile, T* scratch) const {
    const int64_t width = tile.columns.size();
    if (const auto stride = row_stride(); stride && *stride >= width && image_.array.dtype == dtype_of<T>) {
      const T* origin = reinterpret_cast<const T*>(image_.array.data) + image_.origin;
      return {origin + tile.rows.begin * *stride + tile.columns.begin, tile.rows.size(), width, *stride};
    }
    const int64_t depth = image_.shape.c;
    for (int64_t column = tile.columns.begin; column < tile.columns.end;) {
      const Range run{column % depth, std::min(depth, column % depth + tile.columns.end - column)};
      gather(Tap(window_, column / depth), {tile.rows, run}, scratch + (column - tile.columns.begin), width);
      column += run.size();
    }
    return {scratch, tile.rows.size(), width, width};
  }

 private:
  template <class T>
  void gather(const Tap& tap, const Tile& tile, T* values, int64_t stride) const {
    Pixel pixel = pixel_at(output_, tile.rows.begin);
    for (int64_t i = 0; i < tile.rows.size(); ++i, advance(output_, pixel)) {
      if (const auto source = tap.source(pixel, image_.shape)) {
        image_.read(*source, tile.columns, values + i * stride);
      } else {
        std::fill_n(values + i * stride, tile.columns.size(), T{0});
      }
    }
  }

  /// The distance between rows, where each is contiguous: a list of pixels, or a list of dense filters.
  [[nodiscard]] std::optional<int64_t> row_stride() const {
    const auto& [shape, strides, origin, array] = image_;
    if (shape.d > 1 || shape.h > 1) return {};
    if (window_.empty() && shape.n == 1) return strides.w;
    const bool is_whole = window_.size() == 1 && window_[0] == WindowAxis{.size = shape.w};
    if (is_whole && (shape.w == 1 || strides.w == shape.c)) return strides.n;
    return {};
  }

  Image image_;
  Window window_;
  Volume output_;
};

}  // namespace spotweld::cpu
