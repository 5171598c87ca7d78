// How a thread of the depthwise skeleton meets a window. Both compilers include this file.
#pragma once

#include "geometry.cuh"

namespace spotweld::cuda {

constexpr int kDepthwiseThreads = 128;
/// The values that each thread hands over at once when a block merges its results.
constexpr int kDepthwiseExchange = 36;

struct DepthwiseTile {
  int channels;
  int pixels;  ///< Of a strip.
  /// Every line of input is loaded once, for all the filter's rows. Otherwise each of those loads its own.
  bool slides;
  bool resident;  ///< The weights stay in registers.
  bool whole;     ///< No strip is cut by the image's edge, so only its halo needs tests.
};

/// The channels of one group.
struct Group {
  int inputs;
  int outputs;
};

/// A thread has a *ring* of unfinished output rows. In step `t` it takes the input *lines* from
/// `t * lines() + first_line()` on, and its ring starts at the row `t * rows_out() + first_row()`.
struct Stencil {
  constexpr Stencil(const StaticWindow& window, const DepthwiseTile& tile, Group group)
      : h(tile.slides ? window.h : Taps{1, 1, 1, 0, 1}),
        w(window.w),
        pixels(tile.pixels),
        rounds(group.inputs * window.d.size * window.h.size / h.size) {}

  Taps h;
  Taps w;
  int pixels;
  int rounds;  ///< Of a step: one for each input of a group, and for each tap that does not slide.

  [[nodiscard]] constexpr int taps() const { return h.size * w.size; }
  [[nodiscard]] constexpr int lines() const { return h.stride; }
  [[nodiscard]] constexpr int rows_out() const { return h.divisor; }
  [[nodiscard]] constexpr int ring() const {
    const int rows = reach(h) / h.stride + 1;
    return rows > h.divisor ? rows : h.divisor;
  }
  [[nodiscard]] constexpr int first_row() const { return h.dilation < 0 ? -h.offset : 1 - ring(); }
  [[nodiscard]] constexpr int first_line() const { return h.dilation < 0 ? 0 : h.offset; }
  /// The line that a row of the ring reads for a tap. It may be another step's.
  [[nodiscard]] constexpr int line(int row, int tap) const {
    return (row + first_row()) * h.stride + tap * h.dilation + h.offset - first_line();
  }

  /// A strip's pixels lie as far apart as the taps, so that they share their inputs.
  [[nodiscard]] constexpr int spacing() const { return w.stride * w.divisor > 1 || w.size == 1 ? 1 : distance(w); }
  /// Of a line, which starts at the window's corner.
  [[nodiscard]] constexpr int columns() const {
    const int last = (pixels - 1) * spacing() * w.stride + (w.dilation < 0 ? 0 : reach(w)) + w.offset;
    return (last - w.corner() * w.divisor) / w.divisor / spacing() + 1;
  }
  /// The one that a pixel reads for a tap, or -1.
  [[nodiscard]] constexpr int column(int pixel, int tap) const {
    const int shift = w.shift(tap, pixel * spacing() * w.stride);
    return shift < 0 ? -1 : shift / spacing();
  }
  [[nodiscard]] constexpr bool is_halo(int column) const {
    const int at = w.corner() + column * spacing();
    return at < 0 || at > (pixels - 1) * spacing() * w.stride / w.divisor;
  }

  /// The floats between two threads' weights in shared memory: an odd number of 16 bytes, against conflicts.
  [[nodiscard]] constexpr int weight_pitch(int channels) const {
    return ((rounds * taps() * channels + 3) / 4 | 1) * 4;
  }

  static constexpr int distance(Taps taps) { return taps.dilation < 0 ? -taps.dilation : taps.dilation; }
  static constexpr int reach(Taps taps) { return (taps.size - 1) * distance(taps); }
};

/// The images of a batch, one below the other, with as many rows between them as the padding needs.
struct Stack {
  Divisor period;
  int height;
  int width;
  int rows;
};

/// How blocks cover the output. A *walk* is one strip over one range of the stack's rows.
struct Walks {
  Stack input;
  Stack output;
  Divisor column_blocks;
  Divisor threads_across;
  Divisor strips;
  int threads_down;
  int row_blocks;
  int count;
  int range;
  int channels;
  int reversed;
};

}  // namespace spotweld::cuda
