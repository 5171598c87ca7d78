// The plain structs that the host fills and the kernels read. Both compilers include this file.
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

/// The window of a convolution or a pooling, as a kernel's constant.
struct StaticWindow {
  Taps h;
  Taps w;
  bool transposed;  ///< The output's channels are the weights' last axis.
  bool is_matrix;   ///< Its input is a plain matrix, row for row.
};

/// How a tensor moves between memory and a program.
enum class Route : unsigned char {
  kElement,       ///< One by one.
  kVector,        ///< Neighbouring columns together.
  kTile,          ///< By TMA.
  kColumn,        ///< Once, since it is the same in every row.
  kColumnVector,  ///< Likewise, neighbouring columns together.
  kHanded,        ///< Likewise, from an earlier kernel of the same launch.
  kSplitSum,      ///< The sum of a weight gradient's parts, which are whole tensors one after another.
  kSum,           ///< The rest merge a reduction's parts.
  kMax,
  kMin,
  kMean,
  kVariance,
  kVarianceOfLast,  ///< Of the same parts as the load before it.
};

/// How the streaming skeleton's blocks cover slices x rows x columns. A reduction runs over a slice's rows.
struct Sweep {
  int end_block;  ///< Jobs that share a launch take consecutive blocks.
  int blocks;
  Divisor column_blocks;
  Divisor row_blocks;
  Divisor threads_across;
  int threads_down;
  int rows;        ///< Of one slice.
  int chunks;      ///< A chunk is the rows that a block takes at once.
  int parts;       ///< Of the partial results that the program loads.
  int lanes_log2;  ///< Neighbouring threads that share the merging of those parts.
  int discards;    ///< Each cache line of those parts is read by one block alone, which may then drop it.
  int reversed;
};

/// The first argument of a kernel with a grid barrier. Where its blocks cannot all run at once, it is launched twice.
enum class Halves : int { kBoth, kBeforeBarrier, kAfterBarrier };

/// How the cooperative skeleton's blocks cover rows x columns. A block takes every `row_blocks`-th chunk, in *turns*.
/// What is left over is shared out evenly in one more, so that no block keeps the others waiting at the barrier.
struct CooperativeTiling {
  Divisor column_blocks;
  int row_blocks;
  int whole_turns;
  int last_rows;   ///< Of a block, in the turn behind those.
  int kept_turns;  ///< So many of the first turns stay in shared memory.
  int reversed;
};

/// An operand of the portable contraction.
struct Image {
  Extent extent;
  int channels;
  long long strides[3];  // NOLINT(modernize-avoid-c-arrays)
};

/// How the Hopper convolution's blocks cover its output.
struct ConvTiling {
  PixelGrid grid;  ///< The pixels in the order of computing: one phase's, with a halo's gaps.
  Extent output;
  Divisor channel_tiles;
  int row_blocks;
  int row_tiles;
  int reversed;
};

/// 64 channels of a fused weight gradient's narrow operand, and the layout of the gradient that they are part of.
struct NarrowBox {
  int first_channel;
  int channels;
  int wide_stride;
  int narrow_stride;
};

/// How the Hopper weight gradient's blocks cover the filter and split the pixels.
struct WgradTiling {
  PixelGrid grid;
  Divisor column_tiles;
  Divisor row_tiles;
  Divisor chunks;  ///< The input's channels, in 64s.
  int filters;
  int channels;
  int steps;
  int splits;
  int reversed;
};

/// The rows and the 16-bit columns of a *box*: the unit of TMA's loads, and of the 128-byte swizzle.
constexpr int kBox = 64;
constexpr int kBoxBytes = kBox * kBox * 2;
/// The extra pixels of a tile from which every tap of a filter's row reads.
constexpr int kHalo = 16;
constexpr int kStreamingThreads = 256;
constexpr int kCooperativeThreads = 512;
/// The columns of a thread, where they move together.
constexpr int kVectorWidth = 8;
/// The widest output of a layer in a chain, in boxes.
constexpr int kChainBoxes = 2;
/// The parts of a weight gradient that a thread loads at once: an eighth of one for each of 132 multiprocessors.
constexpr int kSplitBatch = 17;
/// The portable contraction's tile: rows and columns, depth, and pitch in shared memory.
constexpr int kPortableTile = 32;
constexpr int kPortableRows = kPortableTile * kPortableTile / kStreamingThreads;  // Of one thread.
constexpr int kPortableDepth = 64;
constexpr int kPortablePitch = kPortableTile + 4;

}  // namespace spotweld::cuda
