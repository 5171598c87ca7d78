// Which pixels a window's taps connect.
#pragma once

#include <optional>

#include "graph/shape.hpp"

namespace spotweld::cpu {

struct Pixel {
  int64_t n = 0;
  int64_t d = 0;
  int64_t h = 0;
  int64_t w = 0;
};

/// The pixel in a row of an image seen as a matrix, and the reverse.
inline Pixel pixel_at(const Volume& image, int64_t row) {
  const int64_t line = row / image.w;
  const int64_t slice = line / image.h;
  return {slice / image.d, slice % image.d, line % image.h, row % image.w};
}
inline int64_t row_of(const Volume& image, Pixel p) { return ((p.n * image.d + p.d) * image.h + p.h) * image.w + p.w; }

/// Moves to the pixel of the next row.
inline void advance(const Volume& image, Pixel& p) {
  if (++p.w < image.w) return;
  p = p.h + 1 < image.h ? Pixel{p.n, p.d, p.h + 1} : p.d + 1 < image.d ? Pixel{p.n, p.d + 1} : Pixel{p.n + 1};
}

/// One of a window's taps, which count along its rows.
class Tap {
 public:
  Tap(const Window& window, int64_t index) {
    const auto [d, h, w] = as_volume(window);
    stride_ = {0, d.stride, h.stride, w.stride};
    shift_ = {0, index / w.size / h.size * d.dilation - d.before, index / w.size % h.size * h.dilation - h.before,
              index % w.size * w.dilation - w.before};
  }

  /// The pixel of `input` that an output pixel reads, unless it is padding.
  [[nodiscard]] std::optional<Pixel> source(Pixel p, const Volume& input) const {
    return inside({p.n, p.d * stride_.d + shift_.d, p.h * stride_.h + shift_.h, p.w * stride_.w + shift_.w}, input);
  }

  /// The pixel of `output` that reads an input pixel, if one does.
  [[nodiscard]] std::optional<Pixel> reader(Pixel p, const Volume& output) const {
    const int64_t d = p.d - shift_.d;
    const int64_t h = p.h - shift_.h;
    const int64_t w = p.w - shift_.w;
    if (w % stride_.w != 0 || h % stride_.h != 0 || d % stride_.d != 0) return {};
    return inside({p.n, d / stride_.d, h / stride_.h, w / stride_.w}, output);
  }

 private:
  static std::optional<Pixel> inside(Pixel p, const Volume& image) {
    if (p.d < 0 || p.d >= image.d || p.h < 0 || p.h >= image.h || p.w < 0 || p.w >= image.w) return {};
    return p;
  }

  Pixel stride_;
  Pixel shift_;
};

}  // namespace spotweld::cpu
