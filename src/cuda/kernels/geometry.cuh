// Index arithmetic: divisions, pixels and windows. Both compilers include this file.
#pragma once

namespace spotweld::cuda {

struct QuotientAndRest {
  int quotient;
  int rest;
};

/// Divides numbers below 2^31 by a multiply and a shift, so that sizes can stay run-time arguments.
struct Divisor {
  int value;
  unsigned multiplier;
  unsigned shift;

  [[nodiscard]] constexpr QuotientAndRest divide(int n) const {
    const auto quotient =
        static_cast<int>(static_cast<unsigned long long>(static_cast<unsigned>(n)) * multiplier >> shift);
    return {quotient, n - quotient * value};
  }
};

/// Rows and volumes are batches of planes too: a row has a height of 1, and `n` counts the slices of all volumes.
struct Pixel {
  int n;
  int h;
  int w;
};

/// Numbers the pixels of a batch of images.
struct PixelGrid {
  Divisor height;
  Divisor width;

  [[nodiscard]] constexpr Pixel pixel(int row) const {
    const auto [line, w] = width.divide(row);
    const auto [n, h] = height.divide(line);
    return {n, h, w};
  }
};

struct Extent {
  int images;
  int height;
  int width;

  [[nodiscard]] constexpr bool holds(Pixel p) const {
    return p.n < images && static_cast<unsigned>(p.h) < static_cast<unsigned>(height) &&
           static_cast<unsigned>(p.w) < static_cast<unsigned>(width);
  }
  [[nodiscard]] constexpr int row(Pixel p) const { return (p.n * height + p.h) * width + p.w; }
};

/// An operand of the portable contraction.
struct Image {
  Extent extent;
  int channels;
  long long strides[3];  // NOLINT(modernize-avoid-c-arrays)
};

/// A window along one axis, as a kernel's constant. For output `i`, tap `r` reads input
/// `(i * stride + r * dilation + offset) / divisor` if that division is exact. A dgrad's dilation is negative.
struct Taps {
  int size;
  int stride;
  int dilation;
  int offset;
  int divisor;

  /// The first input that output 0 may read: the lower corner of an im2col map.
  [[nodiscard]] constexpr int corner() const {
    const int least = offset + (dilation < 0 ? (size - 1) * dilation : 0);
    return (least < 0 ? least - divisor + 1 : least) / divisor;
  }
  /// How far past the corner a tap reads, for the outputs that are `phase` modulo the divisor; -1 if it skips them.
  [[nodiscard]] constexpr int shift(int tap, int phase = 0) const {
    const int distance = phase + tap * dilation + offset - corner() * divisor;
    return distance % divisor == 0 ? distance / divisor : -1;
  }
};

struct Offset {
  int d;
  int h;
  int w;
};

/// No skeleton walks so many phases, and three strides' product need not fit an int.
constexpr int kTooManyPhases = 1 << 20;

/// The window of a convolution or a pooling, as a kernel's constant.
struct StaticWindow {
  Taps h;
  Taps w;
  bool transposed;  ///< The output's channels are the weights' last axis.
  bool is_matrix;   ///< Its input is a plain matrix, row for row.
  int rank = 2;     ///< How many axes it slides along.
  Taps d{1, 1, 1, 0, 1};

  [[nodiscard]] constexpr int taps() const { return d.size * h.size * w.size; }
  [[nodiscard]] constexpr int phases() const {
    const long long all = 1LL * d.divisor * h.divisor * w.divisor;
    return all < kTooManyPhases ? static_cast<int>(all) : kTooManyPhases;
  }
  /// Taps count along the rows, and so do phases.
  [[nodiscard]] constexpr Offset tap(int index) const { return split(index, h.size, w.size); }
  [[nodiscard]] constexpr Offset phase(int index) const { return split(index, h.divisor, w.divisor); }

 private:
  [[nodiscard]] constexpr Offset split(int index, int height, int width) const {
    const int line = index / width;
    return {rank == 3 ? line / height : 0, rank == 3 ? line % height : line, index % width};
  }
};

/// The depths of the volumes whose slices a kernel walks, and of those that it looks up. Only a kernel with a window of
/// rank 3 has them.
struct Depths {
  Divisor walked;
  int other;

  /// The volume that a slice is in, and the depth that a tap reads there; -1 if it reads none.
  [[nodiscard]] constexpr QuotientAndRest source(int slice, Taps taps, int tap) const {
    const auto [n, d] = walked.divide(slice);
    const int at = d * taps.stride + tap * taps.dilation + taps.offset;
    return {n, at >= 0 && at % taps.divisor == 0 && at / taps.divisor < other ? at / taps.divisor : -1};
  }
  /// The same as one of the others' slices, or -1.
  [[nodiscard]] constexpr int source_slice(int slice, Taps taps, int tap) const {
    const auto [n, d] = source(slice, taps, tap);
    return d < 0 ? -1 : n * other + d;
  }
};

}  // namespace spotweld::cuda
