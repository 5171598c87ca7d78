// The mma convolution's epilogue. A thread's sums are 8 neighbouring channels of some pixels, which is what a thread
// of the streaming skeleton has. So it runs the program as those do, straight from and to global memory.
#pragma once

#include "mma.cuh"
#include "rows.cuh"

namespace spotweld::cuda {

template <class Program, MmaTile kTile, MmaEpilogue kShape>
class WarpEpilogue {
  using Reductions = typename Program::Reductions;
  static constexpr int kWidth = kShape.width;
  static constexpr int kRows = kShape.rows;
  static constexpr int kVectors = kVectorWidth / kWidth;
  static constexpr int kBatches = kTile.warp_columns / 4 / kRows;
  static_assert(kSame<typename Program::Real, float> && kRows % 2 == 0);

  /// A thread's place in the tile.
  struct Place {
    u32 thread = fresh_thread_index();
    int octet = thread % 32 / 4;
    int pair = thread % 4;
    int first_channel = kTile.first_channel(thread);
    int first_pixel = kTile.first_column(thread);
  };

 public:
  /// The block has those of a tile's channels from `first` on that lie before `end`.
  WarpEpilogue(const Program& program, int first, int end) : program_(program), first_(first), end_(end) {}

  /// The loads of `run` cannot start before it has the registers, but they can be waiting in the L2 cache.
  template <class RowOf>
  __forceinline__ void prefetch(RowOf row_of) const {
    const Place own;
    const int first = first_ + own.first_channel;
    unrolled<Program::Loads::kSize>([&]<int I>() {
      using Load = typename Program::Loads::template At<I>;
      if constexpr (Load::kRoute == Route::kVector) {
#pragma unroll
        for (int pixel = 0; pixel < kTile.warp_columns; pixel += 32) {
          const int row = row_of(own.first_pixel + pixel + own.thread % 32 % kTile.warp_columns);
#pragma unroll
          for (int channel = 0; channel < kWarpChannels; channel += 128 / sizeof(typename Load::Type)) {
            Location at{Bit::byte_offset(row, first, program_.rows)};
            if constexpr (!Load::kIsBit) at = program_.template locate<I>(row, first + channel);
            if (row >= 0 && first + channel < end_ && at.hit) prefetch_line(load_pointer<I>(program_) + at.offset);
          }
        }
      }
    });
  }

  /// `row_of` gives the row of each of the tile's pixels, or -1. `any_row` is one of their image.
  template <class Sums, class RowOf>
  __forceinline__ void run(Sums& sums, RowOf row_of, int any_row) {
    const Place own;
    const int first = first_ + own.first_channel + kVectorWidth * own.octet;
    unrolled<kVectors>([&]<int V>() {
      const int column = min(first + V * kWidth, end_ - kWidth);
      const Reader<Program, kWidth, kRows> reader(program_, kNoSweep, column, any_row);
      constexpr int kUnroll = kShape.unrolled ? kBatches : 1;
#pragma unroll kUnroll
      for (int batch = 0; batch < kBatches; ++batch) {
        int rows[kRows];
        bool valid[kRows];
        float in[kRows][kWidth][kInputs<Program>];
#pragma unroll
        for (int u = 0; u < kRows; ++u) {
          const int row = row_of(own.first_pixel + batch * 4 * kRows + u / 2 * 8 + 2 * own.pair + u % 2);
          valid[u] = row >= 0 && first + V * kWidth < end_;
          rows[u] = max(row, 0);
          reader.read(rows[u], in[u]);
        }
        // Registers cannot be indexed at run time, so each batch first takes the place of the one before.
#pragma unroll
        for (int u = 0; u < kRows * kBatches; ++u) {
#pragma unroll
          for (int i = 0; i < kWidth; ++i) {
            const auto sum = sums.at(V * kWidth + i, u / 2, u % 2);
            if (u < kRows) in[u][i][0] = sum;
            if (u >= kRows) sums.at(V * kWidth + i, (u - kRows) / 2, u % 2) = sum;
          }
        }
        float out[kRows][kWidth][kOutputs<Program>];
        run_rows(program_, in, out, rows, valid, column);
        reduce_rows(results_[V], out, valid);
        share_counts(results_[V]);
      }
    });
  }

  /// Writes the warp's part of an image's results, and starts afresh. Shared memory is busy with the next tile.
  __forceinline__ void close_image(int image, int block, int blocks) {
    const Place own;
    const int first = first_ + own.first_channel + kVectorWidth * own.octet;
    const int part = block * kTile.warps_across() + own.first_pixel / kTile.warp_columns;
    unrolled<Reductions::kSize>([&]<int I>() {
#pragma unroll
      for (int i = 0; i < kVectorWidth; ++i) {
        const auto mine = of_quad<I>(i);
        if (own.pair != 0 || first + i >= end_) continue;
        store_part(mine, partials_pointer<I>(program_), i64(image) * program_.columns + first + i, part,
                   blocks * kTile.warps_across());
      }
    });
#pragma unroll
    for (auto& results : results_) results = {};
  }

  /// Writes the block's part of each reduction. It overwrites shared memory.
  __forceinline__ void close(int part, int parts) {
    const Place own;
    const int first = first_ + own.first_channel;
    unrolled<Reductions::kSize>([&]<int I>() {
      using Reduction = typename Reductions::template At<I>;
      auto& exchange = shared_as<Reduction[kTile.warps()][kWarpChannels]>();
      const int warp = threadIdx.x / 32;
#pragma unroll
      for (int i = 0; i < kVectorWidth; ++i) {
        const Reduction mine = of_quad<I>(i);
        if (own.pair == 0) exchange[warp][kVectorWidth * own.octet + i] = mine;
      }
      __syncthreads();
      for (int i = lane_index(); warp % kTile.warps_across() == 0 && i < min(kWarpChannels, end_ - first); i += 32) {
        Reduction total = exchange[warp][i];
#pragma unroll
        for (int other = 1; other < kTile.warps_across(); ++other) total.merge(exchange[warp + other][i]);
        store_part(total, partials_pointer<I>(program_), first + i, part, parts);
      }
      __syncthreads();
    });
  }

 private:
  /// Reduction I of the i-th channel, over the warp's pixels.
  template <int I>
  [[nodiscard]] __forceinline__ auto of_quad(int i) {
    auto result = get<I>(results_[i / kWidth])[i % kWidth].result();
    merge_lanes(result, 2);
    return result;
  }

  /// The compiler does not see that a thread's channels all have as many values, and would keep a register for each.
  static __forceinline__ void share_counts(Results<Reductions, kWidth>& results) {
    unrolled<Reductions::kSize>([&]<int I>() {
      if constexpr (kSame<typename Reductions::template At<I>, Moments<float>>) {
#pragma unroll
        for (auto& running : get<I>(results)) running.count = get<I>(results)[0].count;
      }
    });
  }

  const Program& program_;
  int first_;
  int end_;
  Results<Reductions, kWidth> results_[kVectors];
};

}  // namespace spotweld::cuda
