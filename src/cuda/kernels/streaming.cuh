// The streaming skeleton. A thread keeps kWidth neighbouring columns and walks down the rows, so per-channel values
// and running reductions stay in its registers. Several small jobs may share a launch.
#pragma once

#include "rows.cuh"

namespace spotweld::cuda {

/// A thread's part of a chunk: kUnroll rows of kWidth columns. Rows and columns past the end are clamped, so that
/// loads need no branches and all of a chunk's are in flight together.
template <int kUnroll>
struct Cursor {
  int slice;
  int first_row;     // The block's, within the slice.
  int first_column;  // The block's.
  int rows[kUnroll];
  int patch;  // For a core with a `patch_row`, whose threads take patches of its choosing instead of rows.
};

/// A core has run-time arguments, and a `Thread` that puts its results in front of the program's inputs.
struct NoCore {
  template <int kWidth>
  struct Thread {
    Thread(const NoCore&, const Sweep&, int /*column*/) {}
    template <class Cursor, class Inputs>
    void compute(const Cursor&, Inputs&) const {}
  };
};

template <class Arguments, StreamingTile kTile>
struct Job : Arguments {
  using Arguments::core, Arguments::program, Arguments::sweep;
  using Core = decltype(Arguments::core);
  using Program = decltype(Arguments::program);
  using Real = typename Program::Real;
  static constexpr int kWidth = kTile.columns;
  static constexpr int kUnroll = kTile.rows;
  static constexpr int kReductions = Program::Reductions::kSize;
  static constexpr bool kByPatch = requires(const Core& core) { core.patch_row(0, 0); };

  __forceinline__ void run() const {
    const auto [line, column_block] = sweep.column_blocks.divide(blockIdx.x - (sweep.end_block - sweep.blocks));
    const int lines = sweep.column_blocks.divide(sweep.blocks).quotient;
    auto [slice, row_block] = sweep.row_blocks.divide(line);
    if (kTile.by_image && sweep.reversed) slice = sweep.row_blocks.divide(lines - 1 - line).quotient;
    const auto [down, across] = sweep.threads_across.divide(threadIdx.x >> sweep.lanes_log2);
    const int first_column = column_block * sweep.threads_across.value * kWidth;
    const int column = min(first_column + across * kWidth, program.columns - kWidth);
    const bool is_active = down < sweep.threads_down && column == first_column + across * kWidth &&
                           (threadIdx.x & ((1 << sweep.lanes_log2) - 1)) == 0;

    await_previous_kernel();
    const Reader<Program, kWidth, kUnroll> reader(program, sweep, column, slice * sweep.rows);
    const typename Core::template Thread<kWidth> core_thread(core, sweep, column);
    Results<typename Program::Reductions, kWidth> results;

#pragma unroll 1
    for (int turn = row_block; turn < sweep.chunks; turn += sweep.row_blocks.value) {
      const int chunk = sweep.reversed ? sweep.chunks - 1 - turn : turn;
      Cursor<kUnroll> cursor{slice, chunk * (kByPatch ? 1 : kUnroll) * sweep.threads_down, first_column};
      Real in[kUnroll][kWidth][kInputs<Program>];
      bool valid[kUnroll];
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) {
        const int row = cursor.first_row + (kByPatch ? 0 : u * sweep.threads_down) + down;
        valid[u] = is_active && row < sweep.rows;
        cursor.rows[u] = cursor.patch = slice * sweep.rows + min(row, sweep.rows - 1);
        if constexpr (kByPatch) {
          const int pixel = core.patch_row(cursor.patch, u);
          valid[u] &= pixel >= 0;
          cursor.rows[u] = max(pixel, 0);
        }
        reader.read(cursor.rows[u], in[u]);
      }
      core_thread.compute(cursor, in);

      Real out[kUnroll][kWidth][kOutputs<Program>];
      run_rows(program, in, out, cursor.rows, valid, column);
      reader.discard(cursor.rows);
      reduce_rows(results, out, valid);
    }

    unrolled<kReductions>([&]<int I>() {
      typename Program::Reductions::template At<I> mine[kWidth];
#pragma unroll
      for (int i = 0; i < kWidth; ++i) mine[i] = get<I>(results)[i].result();
      merge_down(mine, down, sweep.threads_down, sweep.threads_across.value << sweep.lanes_log2);
      if (!is_active || down != 0) return;
      using Final = typename Program::Finals::template At<Program::Finals::kSize == 0 ? 0 : I>;
      if constexpr (kSame<Final, void>) {
#pragma unroll
        for (int i = 0; i < kWidth; ++i) {
          const i64 element = (kTile.by_image ? 0 : i64(slice) * program.columns) + column + i;
          store_part(mine[i], partials_pointer<I>(program), element, kTile.by_image ? line : row_block,
                     kTile.by_image ? lines : sweep.row_blocks.value);
        }
      } else {
        *static_cast<Final*>(partials_pointer<I>(program)) = narrow<Final>(mine[0].fields[0]);
      }
    });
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
