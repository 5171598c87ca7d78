// The cooperative skeleton: reduce over the rows, finish the results, and apply them, in one cooperative launch.
// A block has a strip of columns and some of the rows. What both passes need of those stays in shared memory as far
// as it fits; the second pass walks back, and so finds the latest of the rest in the L2 cache.
#pragma once

#include "rows.cuh"

namespace spotweld::cuda {

/// Waits for all blocks, and for their writes. The driver gives a cooperative launch a counter of its own, at the
/// address that these two registers hold. The arrivals add up to 2^31, so it needs no reset.
inline void sync_grid() {
  __syncthreads();
  if (threadIdx.x == 0) {
    u64 block;
    asm("{.reg .b32 high, low; mov.u32 high, %%envreg1; mov.u32 low, %%envreg2; mov.b64 %0, {low, high};}"
        : "=l"(block));
    const u32 share = blockIdx.x == 0 ? (1u << 31) - (gridDim.x - 1) : 1;
    u32 before;
    asm volatile("atom.add.release.gpu.u32 %0, [%1 + 4], %2;" : "=r"(before) : "l"(block), "r"(share) : "memory");
    poll([&] {
      u32 now;
      asm volatile("ld.acquire.gpu.u32 %0, [%1 + 4];" : "=r"(now) : "l"(block) : "memory");
      return (before ^ now) >> 31 != 0;
    });
  }
  __syncthreads();
}

/// A program of one element, such as a norm's count of batches, which is not worth a launch.
template <class Program>
void run_single(const Program& program) {
  typename Program::Real in[1][1][kInputs<Program>];
  typename Program::Real out[1][1][kOutputs<Program>];
  unrolled<Program::Loads::kSize>([&]<int I>() { in[0][0][I] = load_element<I>(program, 0, 0); });
  run_rows(program, in, out, {0}, {true}, 0);
}

/// `kSources` has a number for each of Apply's loads. For one that is handed over, it is a store of Finish. For any
/// other it is the load of Reduce, or its store counted on from the loads, that has the same values; or -1.
template <class Arguments, CooperativeTile kTile, int... kSources>
class Cooperative {
  using Reduce = decltype(Arguments::reduce);
  using Finish = decltype(Arguments::finish);
  using Apply = decltype(Arguments::apply);

  static constexpr int kWidth = kVectorWidth;
  static constexpr int kColumns = kTile.threads_across * kWidth;
  static constexpr int kWarps = kCooperativeThreads / 32;
  static constexpr int kWarpRows = 32 / kTile.threads_across;  // Of one load.
  static constexpr int kChunkRows = kWarps * kTile.rows * kWarpRows;
  /// The threads that share a column between the passes.
  static constexpr int kLanes = kCooperativeThreads / kColumns < kWarps ? kCooperativeThreads / kColumns : kWarps;

  template <int I>
  using Load = typename Apply::Loads::template At<I>;
  static constexpr int source(int load) { return ((load-- == 0 ? kSources : 0) + ...); }
  template <int I>
  static constexpr bool kIsKept = !Load<I>::kIsColumn && source(I) >= 0;

  /// Of one turn, for the loads before `kEnd`.
  template <int kEnd>
  static constexpr int kept_bytes() {
    if constexpr (kEnd == 0) {
      return 0;
    } else {
      constexpr int kEach = kIsKept<kEnd - 1> ? sizeof(typename Load<kEnd - 1>::Type) : 0;
      return kept_bytes<kEnd - 1>() + kEach * kWidth * kCooperativeThreads * kTile.rows;
    }
  }
  static constexpr u64 kept_loads() {
    u64 bits = 0;
    int load = 0;
    ((bits |= u64(kSources >= 0) << load++), ...);
    return bits;
  }

 public:
  /// The kept turns follow it.
  struct alignas(16) Shared {
    float handed[Finish::Stores::kSize][kColumns];
    float by_warp[kWarps][Moments<float>::kFields][kColumns + 4];  // The padding spreads a column over the banks.
  };

  explicit Cooperative(const Arguments& args) : args_(args), shared_(shared_as<Shared>()) {
    const auto [row_block, column_block] = args.tiling.column_blocks.divide(blockIdx.x);
    row_block_ = row_block;
    turns_ = args.tiling.whole_turns + (first_of_warp() < args.tiling.last_rows);
    first_column_ = column_block * kColumns;
    column_ = min(first_column_ + strip_column(), args.apply.columns - kWidth);
  }

  template <class... Singles>
  __forceinline__ void run(const Singles&... singles) const {
    await_previous_kernel();
    Results<typename Reduce::Reductions, kWidth> results;
    if (args_.halves != Halves::kAfterBarrier) reduce(results);
    // These load now: the merging hides that, and after the barrier another block may overwrite a running statistic.
    const Reader<Finish, 1> finish_reader(args_.finish, args_.merging, min(merged_column(), args_.apply.columns - 1));
    Reader<Apply, kWidth> apply_reader(args_.apply, args_.merging, column_);
    if (args_.halves != Halves::kAfterBarrier) {
      unrolled<Reduce::Reductions::kSize>([&]<int I>() { write_part<I>(get<I>(results)); });
      if (args_.halves == Halves::kBeforeBarrier) return;
      sync_grid();
    }

    finish(finish_reader);
    __syncthreads();
    unrolled<Apply::Loads::kSize>([&]<int I>() {
      if constexpr (Load<I>::kRoute == Route::kHanded) {
        load_vector(shared_.handed[source(I)] + strip_column(), apply_reader.template column_values<I>());
      }
    });
    const int kept_turns = args_.halves == Halves::kBoth ? args_.tiling.kept_turns : 0;
    int turn = turns_ - 1;
#pragma unroll 1
    for (; turn >= kept_turns; --turn) apply<false>(apply_reader, turn);
#pragma unroll 1
    for (; turn >= 0; --turn) apply<true>(apply_reader, turn);
    if (blockIdx.x == gridDim.x - 1 && threadIdx.x == kCooperativeThreads - 1) (run_single(singles), ...);
  }

 private:
  /// Rows past the end are clamped, so that loads need no branches and are all in flight together.
  struct Rows {
    int index[kTile.rows];
    bool valid[kTile.rows];
  };

  static int first_of_warp() { return threadIdx.x / 32 * kTile.rows * kWarpRows; }
  static int strip_column() { return threadIdx.x % kTile.threads_across * kWidth; }
  [[nodiscard]] int merged_column() const { return first_column_ + threadIdx.x / kLanes % kColumns; }
  [[nodiscard]] bool leads_column() const {
    return threadIdx.x % kLanes == 0 && threadIdx.x < kColumns * kLanes && merged_column() < args_.apply.columns;
  }

  [[nodiscard]] Rows rows_of(int turn) const {
    const auto& tiling = args_.tiling;
    const int share = turn < tiling.whole_turns ? kChunkRows : tiling.last_rows;
    const int first = turn * tiling.row_blocks * kChunkRows + row_block_ * share;
    const int last = args_.apply.rows - 1;
    Rows rows;
#pragma unroll
    for (int u = 0; u < kTile.rows; ++u) {
      const int own = first_of_warp() + u * kWarpRows + threadIdx.x % 32 / kTile.threads_across;
      const int row = min(first + own, last);
      rows.index[u] = tiling.reversed ? last - row : row;
      rows.valid[u] = own < share && first + own <= last && column_ == first_column_ + strip_column();
    }
    return rows;
  }

  /// Only the thread that keeps a value reads it again.
  template <int I>
  [[nodiscard]] auto* kept(int turn, int u) const {
    u8* start = reinterpret_cast<u8*>(&shared_ + 1) + turn * kept_bytes<Apply::Loads::kSize>() + kept_bytes<I>();
    return reinterpret_cast<typename Load<I>::Type*>(start) + (u * kCooperativeThreads + threadIdx.x) * kWidth;
  }

  __forceinline__ void reduce(Results<typename Reduce::Reductions, kWidth>& results) const {
    const Reader<Reduce, kWidth> reader(args_.reduce, args_.merging, column_);
#pragma unroll 1
    for (int turn = 0; turn < turns_; ++turn) {
      const Rows rows = rows_of(turn);
      float in[kTile.rows][kWidth][kInputs<Reduce>];
      float out[kTile.rows][kWidth][kOutputs<Reduce>];
#pragma unroll
      for (int u = 0; u < kTile.rows; ++u) reader.read(rows.index[u], in[u]);
      run_rows(args_.reduce, in, out, rows.index, rows.valid, column_);
      reduce_rows(results, out, rows.valid);
      if (turn < args_.tiling.kept_turns) unrolled<Apply::Loads::kSize>([&]<int I>() { keep<I>(turn, in, out); });
    }
  }

  template <int I, class Inputs, class Outputs>
  __forceinline__ void keep(int turn, const Inputs& in, const Outputs& out) const {
    if constexpr (kIsKept<I>) {
      constexpr int kStore = source(I) - Reduce::Loads::kSize;
#pragma unroll
      for (int u = 0; u < kTile.rows; ++u) {
        float values[kWidth];
#pragma unroll
        for (int i = 0; i < kWidth; ++i) values[i] = kStore < 0 ? in[u][i][source(I)] : out[u][i][kStore];
        store_vector(kept<I>(turn, u), values);
      }
    }
  }

  /// Merges a reduction over each warp's rows, and then over the warps.
  template <int I, class Running>
  __forceinline__ void write_part(const Running (&running)[kWidth]) const {
    using Reduction = typename Reduce::Reductions::template At<I>;
    if constexpr (I > 0) __syncthreads();
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      Reduction mine = running[i].result();
#pragma unroll
      for (int distance = kTile.threads_across; distance < 32; distance *= 2) merge_with_lane(mine, distance);
#pragma unroll
      for (int f = 0; f < Reduction::kFields; ++f) {
        if (threadIdx.x % 32 < kTile.threads_across)
          shared_.by_warp[threadIdx.x / 32][f][strip_column() + i] = mine.fields[f];
      }
    }
    __syncthreads();
    Reduction total;
#pragma unroll
    for (int first = 0; first < kWarps; first += kLanes) {
      Reduction part;
#pragma unroll
      for (int f = 0; f < Reduction::kFields; ++f) {
        part.fields[f] = shared_.by_warp[first + threadIdx.x % kLanes][f][merged_column() - first_column_];
      }
      total.merge(part);
    }
#pragma unroll
    for (int distance = 1; distance < kLanes; distance *= 2) merge_with_lane(total, distance);
    if (leads_column()) {
      store_part(total, partials_pointer<I>(args_.reduce), merged_column(), row_block_, args_.tiling.row_blocks);
    }
  }

  /// Every block finishes its own columns, which spares a second barrier. The first of them writes the results.
  __forceinline__ void finish(const Reader<Finish, 1>& reader) const {
    float in[1][1][kInputs<Finish>];
    float out[1][1][kOutputs<Finish>];
    reader.read(0, in[0]);
    run_rows(args_.finish, in, out, {0}, {leads_column() && row_block_ == 0}, merged_column());
    unrolled<Finish::Stores::kSize>([&]<int I>() {
      using Type = typename Finish::Stores::template At<I>::Type;
      if (leads_column()) shared_.handed[I][merged_column() - first_column_] = round_to<Type>(out[0][0][I]);
    });
  }

  template <bool kIsOnChip>
  __forceinline__ void apply(const Reader<Apply, kWidth>& reader, int turn) const {
    const Rows rows = rows_of(turn);
    float in[kTile.rows][kWidth][kInputs<Apply>];
    float out[kTile.rows][kWidth][kOutputs<Apply>];
#pragma unroll
    for (int u = 0; u < kTile.rows; ++u) {
      reader.template read<kIsOnChip ? kept_loads() : 0>(rows.index[u], in[u]);
      unrolled<Apply::Loads::kSize>([&]<int I>() {
        if constexpr (kIsOnChip && kIsKept<I>) {
          float values[kWidth];
          load_vector(kept<I>(turn, u), values);
#pragma unroll
          for (int i = 0; i < kWidth; ++i) in[u][i][I] = values[i];
        }
      });
    }
    run_rows(args_.apply, in, out, rows.index, rows.valid, column_);
  }

  const Arguments& args_;
  Shared& shared_;
  int row_block_;
  int turns_;
  int first_column_;
  int column_;  // The first of this thread's, clamped.
};

}  // namespace spotweld::cuda
