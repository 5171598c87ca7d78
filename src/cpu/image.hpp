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

struct Image {
  const Shape& shape;
  const Access& access;
  Array array;

  Image(const Operand& operand, const Buffers& buffers)
      : shape(operand.shape), access(operand.access), array(buffers[access.buffer]) {}

  [[nodiscard]] int64_t offset(Pixel p) const {
    return access.offset + p.n * access.strides[0] + p.h * access.strides[1] + p.w * access.strides[2];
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
      : image_(image), window_(window), output_(window == Window{} ? image.shape : output) {}

  /// The image itself, with a row for each pixel.
  explicit Patches(const Image& image) : Patches(image, Window{}, image.shape) {}

  /// A K,R,S,C filter is K images of one patch each.
  static Patches of_filter(const Image& w, const Window& window) {
    return {w, {WindowAxis{.size = window[0].size}, WindowAxis{.size = window[1].size}}, {w.shape[0], 1, 1, 0}};
  }

  [[nodiscard]] int64_t rows() const { return spotweld::rows(output_); }
  [[nodiscard]] int64_t columns() const { return taps(window_) * channels(image_.shape); }

  /// A tile: in place if memory already holds it as a matrix of `T`, or else gathered into `scratch`.
  template <class T>
  Matrix<const T> read(const Tile& tile, T* scratch) const {
    const int64_t width = tile.columns.size();
    if (const auto stride = row_stride(); stride && *stride >= width && image_.array.dtype == dtype_of<T>) {
      const T* origin = reinterpret_cast<const T*>(image_.array.data) + image_.access.offset;
      return {origin + tile.rows.begin * *stride + tile.columns.begin, tile.rows.size(), width, *stride};
    }
    const int64_t depth = channels(image_.shape);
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
    const Shape& shape = image_.shape;
    const Strides& strides = image_.access.strides;
    if (window_ == Window{} && shape[0] == 1 && shape[1] == 1) return strides[2];
    const bool whole = window_ == Window{WindowAxis{.size = shape[1]}, WindowAxis{.size = shape[2]}};
    const bool dense =
        (shape[1] == 1 || strides[1] == shape[2] * shape[3]) && (shape[2] == 1 || strides[2] == shape[3]);
    if (whole && dense && rows() == shape[0]) return strides[0];
    return {};
  }

  Image image_;
  Window window_;
  Shape output_;
};

}  // namespace spotweld::cpu
