// Which pixels a window's taps connect.
#pragma once

#include <optional>

#include "graph/shape.hpp"

namespace spotweld::cpu {

struct Pixel {
  int64_t n = 0;
  int64_t h = 0;
  int64_t w = 0;
};

/// The pixel in a row of an N,H,W,C tensor seen as a matrix, and the reverse.
inline Pixel pixel_at(const Shape& image, int64_t row) {
  return {row / image[2] / image[1], row / image[2] % image[1], row % image[2]};
}
inline int64_t row_of(const Shape& image, Pixel p) { return (p.n * image[1] + p.h) * image[2] + p.w; }

/// Moves to the pixel of the next row.
inline void advance(const Shape& image, Pixel& p) {
  if (++p.w < image[2]) return;
  p = p.h + 1 < image[1] ? Pixel{p.n, p.h + 1, 0} : Pixel{p.n + 1, 0, 0};
}

/// One of a window's taps, which count along its rows.
class Tap {
 public:
  Tap(const Window& window, int64_t index)
      : stride_h_(window[0].stride),
        stride_w_(window[1].stride),
        shift_h_(index / window[1].size * window[0].dilation - window[0].before),
        shift_w_(index % window[1].size * window[1].dilation - window[1].before) {}

  /// The pixel of `input` that an output pixel reads, unless it is padding.
  [[nodiscard]] std::optional<Pixel> source(Pixel p, const Shape& input) const {
    return inside({p.n, p.h * stride_h_ + shift_h_, p.w * stride_w_ + shift_w_}, input);
  }

  /// The pixel of `output` that reads an input pixel, if one does.
  [[nodiscard]] std::optional<Pixel> reader(Pixel p, const Shape& output) const {
    const int64_t h = p.h - shift_h_;
    const int64_t w = p.w - shift_w_;
    if (h % stride_h_ != 0 || w % stride_w_ != 0) return {};
    return inside({p.n, h / stride_h_, w / stride_w_}, output);
  }

 private:
  static std::optional<Pixel> inside(Pixel p, const Shape& image) {
    if (p.h < 0 || p.h >= image[1] || p.w < 0 || p.w >= image[2]) return {};
    return p;
  }

  int64_t stride_h_;
  int64_t stride_w_;
  int64_t shift_h_;
  int64_t shift_w_;
};

}  // namespace spotweld::cpu
