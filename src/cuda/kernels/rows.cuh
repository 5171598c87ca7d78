// Runs a program for a thread that has kWidth neighbouring columns and several rows at once.
#pragma once

#include "program.cuh"
#include "reduction.cuh"

namespace spotweld::cuda {

/// For a `Reader` that merges no parts.
constexpr Sweep kNoSweep{};

/// Reads a program's loads for one thread, which has `kUnroll` rows in flight.
template <class Program, int kWidth, int kUnroll = 1>
class Reader {
 public:
  using Real = typename Program::Real;
  using Loads = typename Program::Loads;

  /// What is the same in every row of a slice is read from `row`.
  Reader(const Program& program, const Sweep& sweep, int column, int row = 0)
      : program_(program), sweep_(sweep), column_(column) {
    unrolled<Loads::kSize>([&]<int I>() {
      using Load = typename Loads::template At<I>;
      if constexpr (Load::kIsColumn && Load::kRoute != Route::kHanded) load<I>(row, columns_[I]);
    });
  }

  /// Where the skeleton puts a load that it hands over.
  template <int I>
  auto& column_values() {
    return columns_[I];
  }

  /// Leaves out the loads whose bits are set in `kSkipped`.
  template <u64 kSkipped = 0>
  void read(int row, Real (&in)[kWidth][kInputs<Program>]) const {
    Moments<Real> moments;
    unrolled<Loads::kSize>([&]<int I>() {
      constexpr bool kIsColumn = Loads::template At<I>::kIsColumn;
      Real values[kWidth] = {};
      if constexpr (Loads::template At<I>::kRoute >= Route::kMean) {
        if constexpr (Loads::template At<I>::kRoute != Route::kVarianceOfLast) {
          moments = merge<Moments<Real>>(load_pointer<I>(program_), i64(row) * program_.columns + column_);
        }
        values[0] = Loads::template At<I>::kRoute == Route::kMean ? moments.mean() : moments.variance();
      } else if constexpr (!kIsColumn && (kSkipped >> I % 64 & 1) == 0) {
        load<I>(row, values);
      }
#pragma unroll
      for (int i = 0; i < kWidth; ++i) in[i][Program::kCoreResults + I] = kIsColumn ? columns_[I][i] : values[i];
    });
  }

  /// Nobody reads a split sum's parts twice, so the cache need not write them back.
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
      for (int i = 0; i < kWidth; ++i) values[i] = bits >> (kWidth == 8 ? i : column_ % 8 + i) & 1 ? 1 : 0;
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

template <int I, class Program, class Real, int kWidth, int kCount>
void store_row(const Program& program, const Real (&out)[kWidth][kCount], int row, int column, bool valid) {
  using Store = typename Program::Stores::template At<I>;
  if constexpr (Store::kIsBit) {
    static_assert(kWidth == 8, "a thread writes a whole byte of a mask");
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

/// Computes `out`, and writes the program's stores.
template <class Program, class Inputs, class Real, int kUnroll, int kWidth, int kCount>
__forceinline__ void run_rows(const Program& program, const Inputs& in, Real (&out)[kUnroll][kWidth][kCount],
                              const int (&rows)[kUnroll], const bool (&valid)[kUnroll], int column) {
#pragma unroll
  for (int u = 0; u < kUnroll; ++u) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) program.run(in[u][i], out[u][i]);
    unrolled<Program::Stores::kSize>([&]<int I>() { store_row<I>(program, out[u], rows[u], column, valid[u]); });
  }
}

template <class Reductions, class Real, int kUnroll, int kWidth, int kCount>
__forceinline__ void reduce_rows(Results<Reductions, kWidth>& results, const Real (&out)[kUnroll][kWidth][kCount],
                                 const bool (&valid)[kUnroll]) {
  int count = 0;
#pragma unroll
  for (const bool counts : valid) count += counts;
  unrolled<Reductions::kSize>([&]<int I>() {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      Real values[kUnroll];
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) values[u] = out[u][i][kCount - Reductions::kSize + I];
      get<I>(results)[i].add(values, valid, count);
    }
  });
}

/// Merges the threads of a streaming block that share columns, as a tree. The top one has the answer.
template <class Reduction, int kWidth>
void merge_down(Reduction (&mine)[kWidth], int down, int threads_down, int row_threads) {
  auto& exchange = shared_as<Reduction[kWidth][kStreamingThreads]>();
  for (int remaining = threads_down; remaining > 1; remaining = (remaining + 1) / 2) {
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

}  // namespace spotweld::cuda
