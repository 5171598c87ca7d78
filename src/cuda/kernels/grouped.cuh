// What the grouped skeletons share: boxes of pixels that arrive by cp.async, and a warp's product by mma.sync.
#pragma once

#include "boxes.cuh"
#include "mma.cuh"

namespace spotweld::cuda {

/// Of a piece of the block's shared memory.
inline u32 piece_address(int piece) { return shared_address(&shared_as<u8>()) + 16 * piece; }

/// Each lane gives the address of one row of the 8 x 8 matrices.
template <bool kTransposed>
__forceinline__ void read_matrices(u32 from, u32 (&m)[4]) {
  kTransposed ? load_transposed(from, m) : load_matrices(from, m);
}

template <bool kTransposed>
__forceinline__ void read_matrices(u32 from, u32 (&m)[2]) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                 : "=r"(m[0]), "=r"(m[1])
                 : "r"(from)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(m[0]), "=r"(m[1])
                 : "r"(from)
                 : "memory");
  }
}

/// A block keeps some groups for life, and walks over boxes of pixels.
template <GroupedTile kTile>
class BoxWalk {
 public:
  static constexpr int kThreads = 32 * kTile.warps;

  __forceinline__ explicit BoxWalk(const BoxGrid& grid) : grid_(grid) {
    const auto [quotient, rest] = grid.column_blocks.divide(blockIdx.x);
    row_block = quotient;
    first_group = rest * kTile.groups;
    groups = min(kTile.groups, grid.groups - first_group);
  }

  /// `load(first pixel, stage)` starts the copies for a box, and `use` gets the same once they have arrived. `prepare`
  /// runs while the first are on their way.
  template <class Load, class Prepare, class Use>
  __forceinline__ void run(Load load, Prepare prepare, Use use) const {
    const auto start = [&](int turn, int stage) {
      if (turn < grid_.count) load(first_pixel(turn), stage);
      commit_copies();
    };
#pragma unroll 1
    for (int stage = 0; stage < kTile.stages - 1; ++stage) start(row_block + stage * grid_.row_blocks, stage);
    prepare();
#pragma unroll 1
    for (int turn = row_block, stage = 0; turn < grid_.count; turn += grid_.row_blocks) {
      asm volatile("cp.async.wait_group %0;" ::"n"(kTile.stages - 2) : "memory");
      __syncthreads();
      start(turn + (kTile.stages - 1) * grid_.row_blocks, (stage == 0 ? kTile.stages : stage) - 1);
      use(first_pixel(turn), stage);
      stage = stage == kTile.stages - 1 ? 0 : stage + 1;
    }
  }

  /// Copies the block's groups, of `kWidth` channels each. All that lies outside the tensor arrives as zeros. A thread
  /// keeps its place in a line.
  template <InputBox kBox, int kWidth>
  __forceinline__ void copy(const auto& tensor, Pixel first, int to) const {
    constexpr InputBox kOwn = kBox;
    constexpr u32 kLine = kOwn.extent.width * kOwn.pieces;
    constexpr u32 kLines = kOwn.extent.images * kOwn.extent.height;
    constexpr u32 kDown = kThreads > kLine ? kThreads / kLine : 1;
    first = {first.n, first.h * kOwn.h.stride + kOwn.h.corner(), first.w * kOwn.w.stride + kOwn.w.corner()};
#pragma unroll 1
    for (u32 i = threadIdx.x; i < kLine * kDown; i += kThreads) {
      const u32 piece = i % kOwn.pieces;
      const int w = i % kLine / kOwn.pieces;
      const bool is_inside = 8 * piece < groups * kWidth && u32(first.w + w) < tensor.extent.width;
      const auto* column = tensor.data + (first_group * kWidth + 8 * piece + i64(first.w + w) * tensor.strides[2]);
      const u32 down = i / kLine;
      const u32 target = piece_address(to + kOwn.place({0, int(down), w}) + piece);
#pragma unroll 5
      for (u32 line = 0; line < kLines; line += kDown) {
        const int n = first.n + (kOwn.extent.images == 1 ? 0 : (line + down) / kOwn.extent.height);
        const int h = first.h + (kOwn.extent.images == 1 ? line + down : (line + down) % kOwn.extent.height);
        const bool copies = is_inside && n < tensor.extent.images && u32(h) < tensor.extent.height;
        if (kLines % kDown == 0 || line + down < kLines)
          copy_or_clear(target + 16 * line * kOwn.line_pitch,
                        column + i64(n) * tensor.strides[0] + i64(h) * tensor.strides[1], copies);
      }
    }
  }

  /// Products also read some of what no copy writes.
  __forceinline__ static void clear(int pieces) {
    for (int i = threadIdx.x; i < pieces; i += kThreads) (&shared_as<Vector<u32, 4>>())[i] = {};
    __syncthreads();
  }

  int row_block;
  int first_group;
  int groups;

 private:
  /// Unless it copies, it does not look at `from`.
  __forceinline__ static void copy_or_clear(u32 to, const void* from, bool copies) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(copies ? 16 : 0) : "memory");
  }

  [[nodiscard]] __forceinline__ Pixel first_pixel(int turn) const {
    const auto [n, h, w] = grid_.boxes.pixel(grid_.reversed ? grid_.count - 1 - turn : turn);
    return {n * kTile.box.images, h * kTile.box.height, w * kTile.box.width};
  }

  const BoxGrid& grid_;
};

}  // namespace spotweld::cuda
