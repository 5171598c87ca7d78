// Fused into the Hopper convolution: the weight gradient between its output and a narrow tensor. It multiplies
// each chunk while that is still in shared memory, which spares a whole pass over the output.
#pragma once

#include "wgmma.cuh"

namespace spotweld::cuda {

/// The narrow operands are `kBoxes` boxes of 64 channels in all. Both warpgroups read the same pixels of them.
template <class T, class Arguments, int kBoxes, int kStages>
struct FusedWgrad {
  static constexpr int kTiles = kStages * kBoxes;

  const Arguments& args;
  SwizzledTile<kBox>* tiles;
  Ring<kStages>& ring;
  u32 use = 0;

  void load(int pixel) {
    Barrier& full = ring.acquire(use);
    full.expect(kBoxes * kBoxBytes);
#pragma unroll
    for (int b = 0; b < kBoxes; ++b) {
      args.maps[b].load(tiles[ring.stage(use) * kBoxes + b].address(), full, args.boxes[b].first_channel, pixel);
    }
    ++use;
  }

  using Sums = Accumulator<T, kBoxes * kBox>;

  __forceinline__ void multiply(Sums& sums, const SwizzledTile<kBox>& chunk) {
    ring.wait(use);
    sums.template multiply<true, true>(chunk.address(), tiles[ring.stage(use) * kBoxes].address(), true);
    sums.await_all();
    ring.release(use++);
  }

  /// `channel` is the first of the warpgroup's 64, of `channels`.
  __forceinline__ void store(const Sums& sums, int part, int channel, int channels) const {
#pragma unroll
    for (int i = 0; i < kBoxes * 32; ++i) {
      const NarrowBox& box = args.boxes[i / 32];
      const int wide = channel + threadIdx.x / 32 % 4 * 16 + lane_index() / 4 + i / 2 % 2 * 8;
      const int narrow = box.first_channel + i % 32 / 4 * 8 + lane_index() % 4 * 2 + i % 2;
      if (wide >= channels || narrow >= box.channels) continue;
      args.parts[i / 32][i64(part) * channels * box.channels + wide * box.wide_stride + narrow * box.narrow_stride] =
          sums.d[i];
    }
  }
};

template <class T, class Arguments, int kStages>
struct FusedWgrad<T, Arguments, 0, kStages> {
  struct Sums {
    void clear() {}
  };
  static constexpr int kTiles = 0;

  const Arguments& args;
  SwizzledTile<kBox>* tiles;
  Ring<kStages>& ring;
};

}  // namespace spotweld::cuda
