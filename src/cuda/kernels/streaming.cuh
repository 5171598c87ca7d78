// The streaming skeleton. A thread keeps kWidth neighbouring columns and walks down the rows, so per-channel values
// and running reductions stay in its registers. Several small jobs may share a launch.
#pragma once

#include "program.cuh"
#include "reduction.cuh"

namespace spotweld::cuda {

/// A thread's part of a chunk: kUnroll rows of kWidth columns. Rows and columns past the end are clamped, so that
/// loads need no branches and all of a chunk's are in flight together.
template <int kUnroll>
struct Cursor {
  int group;
  int first_row;     // The block's, within the group.
  int first_column;  // The block's.
  int rows[kUnroll];
  int patch;  // For a core with a `patch_row`, whose threads take patches of its choosing instead of rows.
};

/// Reads a program's loads for one thread, which has `kUnroll` rows in flight.
template <class Program, int kWidth, int kUnroll = 1>
class Reader {
 public:
  using Real = typename Program::Real;
  using Loads = typename Program::Loads;

  Reader(const Program& program, const Sweep& sweep, int column) : program_(program), sweep_(sweep), column_(column) {
    unrolled<Loads::kSize>([&]<int I>() {
      if constexpr (Loads::template At<I>::kIsColumn) load<I>(0, columns_[I]);
    });
  }

  void read(int row, Real (&in)[kWidth][kInputs<Program>]) const {
    Moments<Real> moments;
    unrolled<Loads::kSize>([&]<int I>() {
      constexpr bool kIsColumn = Loads::template At<I>::kIsColumn;
      Real values[kWidth];
      if constexpr (Loads::template At<I>::kRoute >= Route::kMean) {
        if constexpr (Loads::template At<I>::kRoute != Route::kVarianceOfLast) {
          moments = merge<Moments<Real>>(load_pointer<I>(program_), i64(row) * program_.columns + column_);
        }
        values[0] = Loads::template At<I>::kRoute == Route::kMean ? moments.mean() : moments.variance();
      } else if constexpr (!kIsColumn) {
        load<I>(row, values);
      }
#pragma unroll
      for (int i = 0; i < kWidth; ++i) in[i][Program::kCoreResults + I] = kIsColumn ? columns_[I][i] : values[i];
    });
  }

  /// Nobody reads a weight gradient's parts twice, so the cache need not write them back.
  void discard(const int (&rows)[kUnroll]) const {
    unrolled<Loads::kSize>([&]<int I>() {
      if constexpr (Loads::template At<I>::kRoute == Route::kSplitSum) {
        if (!sweep_.discards) return;
        __syncthreads();
        const int lanes = 1 << sweep_.lanes_log2;
#pragma unroll
        for (const int row : rows) {
          const auto* line = load_pointer<I>(program_) + i64(row) * program_.columns + column_;
          if (reinterpret_cast<u64>(line) % 128 != 0) continue;
          for (int part = threadIdx.x & (lanes - 1); part < sweep_.parts; part += lanes) {
            asm volatile("discard.global.L2 [%0], 128;" ::"l"(line + part * part_size()) : "memory");
          }
        }
      }
    });
  }

 private:
  template <int I>
  void load(int row, Real (&values)[kWidth]) const {
    using Load = typename Loads::template At<I>;
    const i64 element = i64(row) * program_.columns + column_;
    if constexpr (Load::kIsBit) {
      const u32 bits = load_pointer<I>(program_)[Bit::byte_offset(row, column_, program_.rows)].eight;
#pragma unroll
      for (int i = 0; i < kWidth; ++i) values[i] = bits >> i & 1 ? 1 : 0;
    } else if constexpr (Load::kRoute == Route::kSplitSum) {
      add_splits(load_pointer<I>(program_) + element, values);
    } else if constexpr (Load::kRoute == Route::kSum) {
      values[0] = merge<Sum<Real>>(load_pointer<I>(program_), element).fields[0];
    } else if constexpr (Load::kRoute == Route::kMax || Load::kRoute == Route::kMin) {
      values[0] =
          merge<Extreme<Real, Load::kRoute == Route::kMax ? 1 : -1>>(load_pointer<I>(program_), element).fields[0];
    } else if constexpr (Load::kRoute == Route::kVector || Load::kRoute == Route::kColumnVector) {
      const Location at = program_.template locate<I>(row, column_);
      load_vector(load_pointer<I>(program_) + (at.hit ? at.offset : 0), values);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) values[i] = at.hit ? values[i] : 0;
    } else {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) values[i] = load_element<I>(program_, row, column_ + i);
    }
  }

  template <class Reduction, class T>
  Reduction merge(const T* partials, i64 element) const {
    static_assert(kWidth == 1);
    return merge_parts<Reduction>(partials, element, sweep_.parts, sweep_.lanes_log2);
  }

  /// With several rows in flight there are few parts: all are one batch, so that no loop comes between the rows.
  template <class T>
  void add_splits(const T* partials, Real (&values)[kWidth]) const {
    constexpr int kBatch = kUnroll > 1 ? kSplitBatch / kUnroll : sizeof(Real) == 4 ? kSplitBatch : kSplitBatch / 2;
    const int lanes = 1 << sweep_.lanes_log2;
    Sum<Real> totals[kWidth];
    int first = threadIdx.x & (lanes - 1);
#pragma unroll 1
    do {
      Real batch[kBatch][kWidth] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i * lanes < sweep_.parts) load_vector(partials + (first + i * lanes) * part_size(), batch[i]);
      }
#pragma unroll
      for (int i = 0; i < kBatch * kWidth; ++i) totals[i % kWidth].fields[0] += batch[i / kWidth][i % kWidth];
      first += kBatch * lanes;
    } while (kUnroll == 1 && first < sweep_.parts);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      if constexpr (kUnroll == 1) merge_lanes(totals[i], sweep_.lanes_log2);
      values[i] = totals[i].fields[0];
    }
  }

  [[nodiscard]] i64 part_size() const { return i64(program_.rows) * program_.columns; }

  const Program& program_;
  const Sweep& sweep_;
  int column_;
  Real columns_[at_least_one(Loads::kSize)][kWidth];
};

/// A core has run-time arguments, and a `Thread` that puts its results in front of the program's inputs.
struct NoCore {
  template <int kWidth>
  struct Thread {
    Thread(const NoCore&, const Sweep&, int /*column*/) {}
    template <class Cursor, class Inputs>
    void compute(const Cursor&, Inputs&) const {}
  };

  i64 unused;
};

template <class Core, class Program, int kWidth, int kUnroll>
struct Job {
  using Real = typename Program::Real;
  static constexpr int kStores = Program::Stores::kSize;
  static constexpr int kReductions = Program::Reductions::kSize;
  static constexpr bool kByPatch = requires(const Core& core) { core.patch_row(0, 0); };

  Sweep sweep;
  Core core;
  Program program;

  __forceinline__ void run() const {
    const auto [line, column_block] = sweep.column_blocks.divide(blockIdx.x - (sweep.end_block - sweep.blocks));
    const auto [group, row_block] = sweep.row_blocks.divide(line);
    const auto [down, across] = sweep.threads_across.divide(threadIdx.x >> sweep.lanes_log2);
    const int first_column = column_block * sweep.threads_across.value * kWidth;
    const int column = min(first_column + across * kWidth, program.columns - kWidth);
    const bool is_active = down < sweep.threads_down && column == first_column + across * kWidth &&
                           (threadIdx.x & ((1 << sweep.lanes_log2) - 1)) == 0;

    await_previous_kernel();
    const Reader<Program, kWidth, kUnroll> reader(program, sweep, column);
    const typename Core::template Thread<kWidth> core_thread(core, sweep, column);
    Results<typename Program::Reductions, kWidth> results;

#pragma unroll 1
    for (int turn = row_block; turn < sweep.chunks; turn += sweep.row_blocks.value) {
      const int chunk = sweep.reversed ? sweep.chunks - 1 - turn : turn;
      Cursor<kUnroll> cursor{group, chunk * (kByPatch ? 1 : kUnroll) * sweep.threads_down, first_column};
      Real in[kUnroll][kWidth][kInputs<Program>];
      bool valid[kUnroll];
      int count = 0;
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) {
        const int row = cursor.first_row + (kByPatch ? 0 : u * sweep.threads_down) + down;
        valid[u] = is_active && row < sweep.rows;
        cursor.rows[u] = cursor.patch = group * sweep.rows + min(row, sweep.rows - 1);
        if constexpr (kByPatch) {
          const int pixel = core.patch_row(cursor.patch, u);
          valid[u] &= pixel >= 0;
          cursor.rows[u] = max(pixel, 0);
        }
        count += valid[u];
        reader.read(cursor.rows[u], in[u]);
      }
      core_thread.compute(cursor, in);

      Real out[kUnroll][kWidth][kOutputs<Program>];
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) {
#pragma unroll
        for (int i = 0; i < kWidth; ++i) program.run(in[u][i], out[u][i]);
        unrolled<kStores>([&]<int I>() { store<I>(out[u], cursor.rows[u], column, valid[u]); });
      }
      reader.discard(cursor.rows);
      unrolled<kReductions>([&]<int I>() {
#pragma unroll
        for (int i = 0; i < kWidth; ++i) {
          Real values[kUnroll];
#pragma unroll
          for (int u = 0; u < kUnroll; ++u) values[u] = out[u][i][kStores + I];
          get<I>(results)[i].add(values, valid, count);
        }
      });
    }

    unrolled<kReductions>([&]<int I>() {
      typename Program::Reductions::template At<I> mine[kWidth];
#pragma unroll
      for (int i = 0; i < kWidth; ++i) mine[i] = get<I>(results)[i].result();
      merge_down(mine, down);
      if (!is_active || down != 0) return;
      using Final = typename Program::Finals::template At<Program::Finals::kSize == 0 ? 0 : I>;
      if constexpr (kSame<Final, void>) {
#pragma unroll
        for (int i = 0; i < kWidth; ++i) {
          store_part(mine[i], partials_pointer<I>(program), i64(group) * program.columns + column + i, row_block,
                     sweep.row_blocks.value);
        }
      } else {
        *static_cast<Final*>(partials_pointer<I>(program)) = narrow<Final>(mine[0].fields[0]);
      }
    });
  }

 private:
  template <int I>
  void store(const Real (&out)[kWidth][kOutputs<Program>], int row, int column, bool valid) const {
    using Store = typename Program::Stores::template At<I>;
    if constexpr (Store::kIsBit) {
      u32 bits = 0;
#pragma unroll
      for (int i = 0; i < kWidth; ++i) bits |= out[i][I] != 0 ? 1 << i : 0;
      if (valid) store_pointer<I>(program)[Bit::byte_offset(row, column, program.rows)].eight = bits;
    } else if constexpr (Store::kRoute == Route::kVector) {
      Real values[kWidth];
#pragma unroll
      for (int i = 0; i < kWidth; ++i) values[i] = out[i][I];
      if (valid) store_vector(store_address<I>(program, row, column), values);
    } else {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        if (valid) *store_address<I>(program, row, column + i) = narrow<typename Store::Type>(out[i][I]);
      }
    }
  }

  /// Merges the threads that share columns, as a tree. The top one has the answer.
  template <class Reduction>
  void merge_down(Reduction (&mine)[kWidth], int down) const {
    auto& exchange = shared_as<Reduction[kWidth][kStreamingThreads]>();
    const int row_threads = sweep.threads_across.value << sweep.lanes_log2;
    for (int remaining = sweep.threads_down; remaining > 1; remaining = (remaining + 1) / 2) {
      const int half = (remaining + 1) / 2;
      __syncthreads();
#pragma unroll
      for (int i = 0; i < kWidth; ++i) exchange[i][threadIdx.x] = mine[i];
      __syncthreads();
      if (down + half >= remaining) continue;
#pragma unroll
      for (int i = 0; i < kWidth; ++i) mine[i].merge(exchange[i][threadIdx.x + half * row_threads]);
    }
  }
};

/// Runs this block's job if it is one of these.
template <class Job, int N>
__forceinline__ bool run_jobs(const Job (&jobs)[N]) {
  if (blockIdx.x >= jobs[N - 1].sweep.end_block) return false;
  int first = 0;
  for (int last = N - 1; first < last;) {
    const int middle = (first + last) / 2;
    if (blockIdx.x < jobs[middle].sweep.end_block) {
      last = middle;
    } else {
      first = middle + 1;
    }
  }
  jobs[first].run();
  return true;
}

}  // namespace spotweld::cuda
