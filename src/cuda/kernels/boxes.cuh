// How the grouped skeletons lay their tiles out in shared memory. Both compilers include this file.
// Lengths there count *pieces* of 16 bytes, or 8 channels. Pitches are odd, so that 8 neighbours never share a bank.
#pragma once

#include "stencil.cuh"

namespace spotweld::cuda {

struct GroupedTile {
  Extent box;  ///< The output pixels of one phase.
  int groups;
  int warps;
  int slabs;  ///< Of 16 pixels, that a warp of a convolution takes at once.
  int stages;

  [[nodiscard]] constexpr int pixels() const { return box.images * box.height * box.width; }
  [[nodiscard]] constexpr int all_slabs() const { return (pixels() + 15) / 16; }
  /// The warps of a convolution that have the same groups.
  [[nodiscard]] constexpr int team() const { return (all_slabs() + slabs - 1) / slabs; }
  [[nodiscard]] constexpr Pixel pixel(unsigned index) const {
    const int line = static_cast<int>(index / box.width);
    return {box.images == 1 ? 0 : line / box.height, box.images == 1 ? line : line % box.height,
            static_cast<int>(index % box.width)};
  }
};

/// The inputs that a window reads for a box of outputs. A line has its pixels in the order of their remainders modulo
/// the stride, so that each tap reads neighbours.
struct InputBox {
  constexpr InputBox(Taps h, Taps w, Extent outputs, int channels)
      : h(h),
        w(w),
        extent{outputs.images, span(h, outputs.height), span(w, outputs.width)},
        pieces(channels / 8),
        pixel_pitch(pieces | 1),
        run((extent.width + w.stride - 1) / w.stride),
        line_pitch(w.stride * run * pixel_pitch) {
    // As if the next row of outputs went on where the last ends.
    for (int i = 0; i < 8 && (h.stride * line_pitch - outputs.width * pixel_pitch) % 8 != 0; ++i) ++line_pitch;
  }

  Taps h;
  Taps w;
  Extent extent;
  int pieces;
  int pixel_pitch;
  int run;
  int line_pitch;

  [[nodiscard]] constexpr int pixels() const { return extent.images * extent.height * extent.width; }
  [[nodiscard]] constexpr int size() const { return extent.images * extent.height * line_pitch; }
  [[nodiscard]] constexpr int place(Pixel p) const {
    return (p.n * extent.height + p.h) * line_pitch + (p.w % w.stride * run + p.w / w.stride) * pixel_pitch;
  }
  /// Of an output's window.
  [[nodiscard]] constexpr int corner(Pixel p) const { return place({p.n, p.h * h.stride, 0}) + p.w * pixel_pitch; }
  /// From there to a tap's input, or -1 if the tap skips the phase.
  [[nodiscard]] constexpr int shift(int tap, int phase) const {
    const int down = h.shift(tap / w.size, phase / w.divisor);
    const int across = w.shift(tap % w.size, phase % w.divisor);
    return down < 0 || across < 0 ? -1 : place({0, down, across});
  }

  static constexpr int span(Taps taps, int outputs) {
    const int last = taps.divisor - 1 + (taps.dilation < 0 ? 0 : (taps.size - 1) * taps.dilation) + taps.offset;
    return (outputs - 1) * taps.stride + (last - taps.corner() * taps.divisor) / taps.divisor + 1;
  }
};

/// The most pieces that one of many consecutive ranges of channels touches.
constexpr int most_pieces(int width) {
  int most = 0;
  for (int i = 0; i < 8; ++i) most = most > (i * width % 8 + width + 7) / 8 ? most : (i * width % 8 + width + 7) / 8;
  return most;
}

struct GroupedConvLayout {
  constexpr GroupedConvLayout(const StaticWindow& window, Group group, const GroupedTile& tile)
      : x(window.h, window.w, tile.box, tile.groups * group.inputs),
        depth(most_pieces(group.inputs)),
        bundle(8 % group.inputs == 0 ? 8 / group.inputs : 1),
        bands((bundle * group.outputs + 7) / 8),
        across(tile.groups * group.outputs / 8),
        down(32 * tile.warps / across),
        tap_pitch(window.transposed ? bands : depth),
        filter_pitch(window.taps() * tap_pitch | 1),
        sums_pitch(across | 1),
        sums_plane(16 * tile.all_slabs() * sums_pitch + 4),
        weights(tile.stages * x.size()),
        sums(weights + (tile.groups * (window.transposed ? group.inputs : group.outputs) + 16) * filter_pitch),
        size(sums + 2 * sums_plane) {
    for (int length = 2; length <= 8 && strips(tile) > 1; ++length) {
      if (tile.box.width % length == 0) strip = length;
    }
  }

  /// Of one thread of the epilogue.
  [[nodiscard]] constexpr int strips(const GroupedTile& tile) const {
    return (tile.pixels() / strip + down - 1) / down;
  }

  InputBox x;
  int depth;   ///< The pieces that hold a group's inputs.
  int bundle;  ///< The groups that share one piece, and so a product.
  int bands;   ///< Their outputs, in eights.
  int across;  ///< The epilogue's threads.
  int down;
  int strip = 1;
  int tap_pitch;
  int filter_pitch;
  int sums_pitch;
  int sums_plane;  ///< One has the first four of each eight channels, and the other the rest.
  int weights;     ///< Where they start.
  int sums;
  int size;
};

struct GroupedWgradLayout {
  constexpr GroupedWgradLayout(const StaticWindow& window, Group group, const GroupedTile& tile)
      : x(window.h, window.w, tile.box, tile.groups * group.inputs),
        dy({1, 1, 1, 0, 1}, {1, 1, 1, 0, 1}, tile.box, tile.groups * group.outputs),
        stage(x.size() + 16 * tile.all_slabs() * dy.pixel_pitch) {
    for (int piece = 0; piece < x.pieces; ++piece) {
      const int count = (((8 * piece + 7) / group.inputs + 1) * group.outputs + 7) / 8 - first_band(group, piece);
      bands = bands > count ? bands : count;
    }
    size = tile.stages * stage + bands;
  }

  InputBox x;
  InputBox dy;
  int stage;
  int bands = 0;  ///< The most pieces of dy that meet one of x.
  int size = 0;

  static constexpr int first_band(Group group, int piece) { return 8 * piece / group.inputs * group.outputs / 8; }
};

/// How blocks cover the groups and the pixels.
struct BoxGrid {
  PixelGrid boxes;
  Divisor column_blocks;
  Extent output;
  int count;
  int row_blocks;
  int groups;
  int reversed;
};

}  // namespace spotweld::cuda
