// What launchers and skeletons must agree on: routes, tiles and constants. Both compilers include this file.
#pragma once

#include "geometry.cuh"

namespace spotweld::cuda {

/// How a tensor moves between memory and a program.
enum class Route : unsigned char {
  kElement,       ///< One by one.
  kVector,        ///< Neighbouring columns together.
  kTile,          ///< By TMA.
  kColumn,        ///< Once, since it is the same in every row.
  kColumnVector,  ///< Likewise, neighbouring columns together.
  kHanded,        ///< Likewise, from an earlier kernel of the same launch.
  kSplitSum,      ///< The sum of a contraction's parts, which are whole tensors one after another.
  kSum,           ///< The rest merge a reduction's parts.
  kMax,
  kMin,
  kMean,
  kVariance,
  kVarianceOfLast,  ///< Of the same parts as the load before it.
};

/// Whether a load is the same in every row, so that a thread keeps it.
constexpr bool is_column(Route route) {
  return route == Route::kColumn || route == Route::kColumnVector || route == Route::kHanded;
}

/// A program's columns: the channels of so many neighbouring pixels.
struct Columns {
  int pixels = 1;
  int channels = 0;  ///< Known only if there are several pixels.

  /// A column's pixel and channel.
  [[nodiscard]] constexpr QuotientAndRest split(int column) const {
    return pixels > 1 ? QuotientAndRest{column / channels, column % channels} : QuotientAndRest{0, column};
  }
  /// How many of a mask's words hold 64 columns.
  [[nodiscard]] constexpr int mask_words() const { return pixels > 1 && channels < 64 ? 64 / channels : 1; }
};

/// What a thread of the streaming skeleton takes at once.
struct StreamingTile {
  int columns;
  int rows;
  /// The sweep's slices are images only so that a thread keeps their values. Reductions still take all rows.
  bool by_image = false;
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

/// How the threads of the rowwise skeleton share a row.
struct RowTile {
  int lanes;    ///< Threads.
  int vectors;  ///< Of each,
  int width;    ///< and of so many columns.
  int batch;    ///< The vectors that a thread has in flight.
  int slots;    ///< The values that a row's passes hand on.
};

/// What a pass of the rowwise skeleton runs for, and reduces over.
enum class Walk : unsigned char { kOnce, kAlongRow, kDownColumns };

struct CooperativeTile {
  int threads_across;
  int rows;  // That a thread has in flight.
};

/// Neighbouring pixels of a narrow convolution that count as one *wide* pixel, so that their channels fill a box.
/// Along a row, the wide filter holds the real one once for each of y's pixels, and zeros around it.
struct Packing {
  int x = 1;  ///< Pixels, of the forward convolution's operand
  int y = 1;  ///< and of its result. The ratio is the stride.
  int channels = 0;
  int filters = 0;
  int size = 0;  ///< The real filter's taps along a row.
  int origin = 0;

  [[nodiscard]] constexpr bool is_used() const { return x > 1; }
  /// The real tap between two pixels under a wide tap. It may lie outside the filter.
  [[nodiscard]] constexpr int tap(int wide, int of_x, int of_y) const {
    return x * wide + of_x - x / y * of_y + origin;
  }
  /// The most filters that never straddle a box or a pixel.
  [[nodiscard]] constexpr int box_rows() const { return (filters | 64) & -(filters | 64); }
  [[nodiscard]] constexpr Columns result(bool transposed) const {
    return transposed ? Columns{x, channels} : y > 1 ? Columns{y, filters} : Columns{};
  }
};

struct ConvTile {
  /// 128: the warpgroups share each tile's pixels. 64: they take turns, so one's epilogue hides behind the other's
  /// products.
  int channels;
  int pixels;
  /// With so many more pixels, the taps of a filter's row read one loaded tile, each from its own start. The rows of
  /// pixels then keep their padding, as gaps for which nothing is stored.
  int halo;
  /// All of the block's weights stay in shared memory.
  bool resident;
  /// No tile has pixels of two images, so a value for each image and channel is one for each column.
  bool by_image;
  bool ragged;          ///< An image's last tile is not full.
  bool reduces_images;  ///< Each image has results of its own.
  bool batched;         ///< Each image is a batch of a matrix product. Its weights take a tap's place.
  int quarters;         // Of a 128-byte row of input channels, that hold any.
  /// If not 0, the quarters that have any weight: four bits for each tap of a haloed row, chunk after chunk.
  unsigned long long used_quarters;
  Packing packing;
  int filters = 64;  ///< Of a box, that are loaded. The others' sums are never stored.
  int x_tiles = 1;   ///< Of a stage. A prologue may load several.
  int pixel_stages = 2;
  int weight_stages = 2;
  int slots = 2;
  /// Of a fused weight gradient, which reads the program's first store.
  int wgrad_boxes;
  int wgrad_stages = 1;
  /// The epilogue's chunks overlap, which hides their latencies. That would make a heavy one spill.
  bool unrolled;
};

/// 64 channels of a fused weight gradient's narrow operand, and the layout of the gradient that they are part of.
struct NarrowBox {
  int first_channel;
  int channels;
  int wide_stride;
  int narrow_stride;
};

struct WgradTile {
  int warpgroups_down;  // Along the filters; each has 64.
  int warpgroups_across;
  int boxes;  // A warpgroup's columns: each box is one tap's 64 channels.
  /// A warpgroup's boxes are neighbouring taps of a filter's row, which all read one loaded tile. The rows of pixels
  /// then have gaps between them, where dy loads as zero.
  bool halo;
  int stages;
  Packing packing;
  int x_tiles = 1;  ///< For each box. A prologue may load several.
  int dy_tiles = 1;
};

struct ChainTile {
  int warpgroups;
  int chunks;  // The first input's channels, in 64s.
  int stores;  // The most that one layer sends by TMA,
  int masks;   // and as bits.
};

struct LayerShape {
  int chunks;  // The input's channels, in 64s.
  int boxes;   // The output's.
  bool transposed;
  int feeds;      // The store that the next layer reads, or -1.
  bool sends_it;  // Whether anything else does, so that it must go to memory too.
};

/// The rows and the 16-bit columns of a *box*: the unit of TMA's loads, and of the 128-byte swizzle.
constexpr int kBox = 64;
constexpr int kBoxBytes = kBox * kBox * 2;
/// A halo's pixels come in such numbers.
constexpr int kHalo = 16;
constexpr int kStreamingThreads = 256;
constexpr int kCooperativeThreads = 512;
/// The columns of a thread, where they move together.
constexpr int kVectorWidth = 8;
/// The widest output of a layer in a chain, in boxes.
constexpr int kChainBoxes = 2;
/// The parts of a split sum that a thread loads at once: an eighth of one for each of 132 multiprocessors.
constexpr int kSplitBatch = 17;
/// The portable contraction's tile: rows and columns, depth, and pitch in shared memory.
constexpr int kPortableTile = 32;
constexpr int kPortableRows = kPortableTile * kPortableTile / kStreamingThreads;  // Of one thread.
constexpr int kPortableDepth = 64;
constexpr int kPortablePitch = kPortableTile + 4;

}  // namespace spotweld::cuda
