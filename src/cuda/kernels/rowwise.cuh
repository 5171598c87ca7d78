// The rowwise skeleton: the passes of a layer norm or a softmax in one launch. Some threads take a row through all of
// them. They hand its sums and scales on in registers, and find its elements again in the cache.
#pragma once

#include "rows.cuh"

namespace spotweld::cuda {

/// A program, whose results for a row fill the slots from `kOwnSlot` on. `kSlots` has one for each handed load.
template <class Program, Walk kOwnWalk, int kOwnSlot, int... kSlots>
struct Pass : Program {
  static constexpr Walk kWalk = kOwnWalk;
  static constexpr int kFirstSlot = kOwnSlot;
  static constexpr int slot(int load) { return ((load-- == 0 ? kSlots : 0) + ... + 0); }
};

/// One thread in one pass.
template <RowTile kTile, class Pass>
class RowThread {
  using Reductions = typename Pass::Reductions;
  using Slots = float[kTile.slots];
  static constexpr bool kIsOnce = Pass::kWalk == Walk::kOnce;
  static constexpr int kWidth = kIsOnce ? 1 : kTile.width;
  static constexpr int kVectors = kIsOnce ? 1 : kTile.vectors;

 public:
  explicit RowThread(const Pass& pass) : pass_(pass) {}

  /// Rows and columns past the end are clamped, so that loads need no branches.
  __forceinline__ void run(int row, bool exists, Slots& slots) {
    Results<Reductions, 1> of_row;
#pragma unroll
    for (int first = 0; first < kVectors; first += kTile.batch) {
      float in[kTile.batch][1][kWidth][kInputs<Pass>];
#pragma unroll
      for (int v = first; v < min(first + kTile.batch, kVectors); ++v) read(row, column(v), slots, in[v - first][0]);
#pragma unroll
      for (int v = first; v < min(first + kTile.batch, kVectors); ++v) {
        float out[1][kWidth][kOutputs<Pass>];
        run_rows(pass_, in[v - first], out, {row}, {exists && owns(v)}, column(v));
        if constexpr (Pass::kWalk == Walk::kDownColumns) reduce_rows(of_columns_[v], out, {exists && owns(v)});
        if constexpr (Pass::kWalk == Walk::kAlongRow) add(of_row, out[0], owns(v));
        unrolled<kIsOnce ? Pass::Stores::kSize : 0>([&]<int I>() {
          slots[Pass::kFirstSlot + I] = round_to<typename Pass::Stores::template At<I>::Type>(out[0][0][I]);
        });
      }
    }
    unrolled<Pass::kWalk == Walk::kAlongRow ? Reductions::kSize : 0>(
        [&]<int I>() { hand(merge_row(get<I>(of_row)[0].result()), slots + Pass::kFirstSlot + 2 * I); });
  }

  /// Writes the block's part of each reduction down the columns.
  __forceinline__ void close() {
    unrolled<Pass::kWalk == Walk::kDownColumns ? Reductions::kSize : 0>([&]<int I>() {
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        typename Reductions::template At<I> mine[kWidth];
#pragma unroll
        for (int i = 0; i < kWidth; ++i) mine[i] = get<I>(of_columns_[v])[i].result();
        merge_down(mine, threadIdx.x / kTile.lanes, kStreamingThreads / kTile.lanes, kTile.lanes);
        if (threadIdx.x >= kTile.lanes || !owns(v)) continue;
#pragma unroll
        for (int i = 0; i < kWidth; ++i)
          store_part(mine[i], partials_pointer<I>(pass_), column(v) + i, blockIdx.x, gridDim.x);
      }
    });
  }

 private:
  static int unclamped(int vector) { return (vector * kTile.lanes + threadIdx.x % kTile.lanes) * kWidth; }
  [[nodiscard]] bool owns(int vector) const { return unclamped(vector) < pass_.columns; }
  [[nodiscard]] int column(int vector) const { return kIsOnce ? 0 : min(unclamped(vector), pass_.columns - kWidth); }

  __forceinline__ void read(int row, int column, const Slots& slots, float (&in)[kWidth][kInputs<Pass>]) const {
    Reader<Pass, kWidth> reader(pass_, kNoSweep, column);
    unrolled<Pass::Loads::kSize>([&]<int I>() {
      if constexpr (Pass::Loads::template At<I>::kRoute == Route::kHanded) {
#pragma unroll
        for (float& value : reader.template column_values<I>()) value = slots[Pass::slot(I)];
      }
    });
    reader.read(row, in);
  }

  static __forceinline__ void add(Results<Reductions, 1>& results, const float (&out)[kWidth][kOutputs<Pass>],
                                  bool counts) {
    unrolled<Reductions::kSize>([&]<int I>() {
      float values[kWidth];
      bool valid[kWidth];
#pragma unroll
      for (int i = 0; i < kWidth; ++i) values[i] = out[i][Pass::Stores::kSize + I], valid[i] = counts;
      get<I>(results)[0].add(values, valid, counts ? kWidth : 0);
    });
  }

  /// All threads of the row get the same bits.
  template <class Reduction>
  static __forceinline__ Reduction merge_row(Reduction mine) {
#pragma unroll
    for (int distance = 1; distance < min(kTile.lanes, 32); distance *= 2) merge_with_lane(mine, distance);
    if constexpr (kTile.lanes > 32) {
      constexpr int kWarps = kTile.lanes / 32;
      auto& by_warp = shared_as<Reduction[kStreamingThreads / 32]>();
      __syncthreads();
      if (threadIdx.x % 32 == 0) by_warp[threadIdx.x / 32] = mine;
      __syncthreads();
      const Reduction* parts = by_warp + threadIdx.x / kTile.lanes * kWarps;
      mine = parts[0];
#pragma unroll
      for (int warp = 1; warp < kWarps; ++warp) mine.merge(parts[warp]);
    } else if constexpr (Reduction::kFields > 1) {  // The others' merging commutes.
#pragma unroll
      for (float& field : mine.fields) field = __shfl_sync(kAllLanes, field, 0, kTile.lanes);
    }
    return mine;
  }

  static void hand(const Moments<float>& moments, float* slots) {
    slots[0] = moments.mean(), slots[1] = moments.variance();
  }
  static void hand(const auto& result, float* slots) { slots[0] = result.fields[0]; }

  const Pass& pass_;
  Results<Reductions, kWidth> of_columns_[kVectors];
};

template <RowTile kTile, class... Passes>
__forceinline__ void run_rowwise(int rows, bool reversed, const Passes&... passes) {
  constexpr u32 kRows = kStreamingThreads / kTile.lanes;
  await_previous_kernel();
  [&](RowThread<kTile, Passes>... threads) {
#pragma unroll 1
    for (u32 first = blockIdx.x * kRows; first < rows; first += gridDim.x * kRows) {
      const int own = first + threadIdx.x / kTile.lanes;
      const int row = min(own, rows - 1);
      float slots[kTile.slots];
      (threads.run(reversed ? rows - 1 - row : row, own < rows, slots), ...);
    }
    (threads.close(), ...);
  }(RowThread<kTile, Passes>(passes)...);
}

}  // namespace spotweld::cuda
