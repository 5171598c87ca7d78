// A grouped convolution's weight gradient, with pixels as the depth. A warp keeps one piece of x under all taps, two at
// a time, against the pieces of dy that its groups have. Sums between two groups are dropped.
#pragma once

#include "grouped.cuh"

namespace spotweld::cuda {

template <class T, class Arguments, StaticWindow kWindow, Group kGroup, GroupedTile kTile>
class GroupedWgrad {
  static constexpr GroupedWgradLayout kLayout{kWindow, kGroup, kTile};
  static constexpr int kTaps = kWindow.taps();
  static constexpr int kPairs = (kTaps + 1) / 2;
  static constexpr int kBands = kLayout.bands;
  static constexpr int kPixels = kTile.pixels();
  static constexpr int kSlabs = kTile.all_slabs();
  static constexpr int kDy = kLayout.x.size();
  static_assert(kTile.warps == kLayout.x.pieces);

 public:
  using Shared = Vector<u32, 4>[kLayout.size];

  __forceinline__ explicit GroupedWgrad(const Arguments& args) : args_(args), walk_(args.grid) {}

  __forceinline__ void run() const {
    const int piece = threadIdx.x / 32;
    const int lane = threadIdx.x % 32;
    const int first_band = GroupedWgradLayout::first_band(Group(kGroup), piece);
    float sums[kPairs][kBands][4] = {};
    const auto load = [&](Pixel first, int stage) {
      walk_.template copy<kLayout.x, kGroup.inputs>(args_.x, first, stage * kLayout.stage);
      walk_.template copy<kLayout.dy, kGroup.outputs>(args_.dy, first, stage * kLayout.stage + kDy);
    };
    const auto use = [&](Pixel, int stage) {
      constexpr InputBox kBox = kLayout.x;
      constexpr GroupedTile kOwn = kTile;
#pragma unroll 2
      for (int slab = 0; slab < kSlabs; ++slab) {
        const int start = stage * kLayout.stage;
        u32 dy[kBands][2];
#pragma unroll
        for (int i = 0; i < kBands; ++i)
          read_matrices<true>(
              piece_address(start + kDy + (16 * slab + lane % 16) * kLayout.dy.pixel_pitch + first_band + i), dy[i]);
        const Pixel own = kOwn.pixel(min(16 * slab + lane / 16 * 8 + lane % 8, kPixels - 1));
        const u32 corner = piece_address(start + kBox.corner(own) + piece);
        unrolled<kPairs>([&]<int kPair>() {
          constexpr int kFirst = kLayout.x.shift(2 * kPair, 0);
          constexpr int kSecond = kLayout.x.shift(2 * kPair + 1 < kTaps ? 2 * kPair + 1 : 2 * kPair, 0);
          u32 x[4];
          read_matrices<true>(corner + lane / 8 % 2 * 16 * (kSecond - kFirst) + 16 * kFirst, x);
#pragma unroll
          for (int i = 0; i < kBands; ++i) multiply_bands<T, T>(sums[kPair][i], x, dy[i]);
        });
      }
    };
    if constexpr (kPixels % 16 != 0) walk_.clear(kLayout.size);
    await_previous_kernel();
    walk_.run(
        load, [] {}, use);

    const int channel = 8 * piece + lane / 4;
    const int group = channel / kGroup.inputs;
    if (group >= walk_.groups) return;
    constexpr int kFilter = kTaps * kGroup.inputs;
    const i64 first_group = i64(walk_.row_block) * args_.grid.groups + walk_.first_group;
    float* part = args_.parts + first_group * kGroup.outputs * kFilter + channel % kGroup.inputs;
#pragma unroll
    for (int i = 0; i < 2 * kBands; ++i) {
      const int filter = 8 * (first_band + i / 2) + lane % 4 * 2 + i % 2;
      if (filter / kGroup.outputs != group) continue;
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap)
        part[filter * kFilter + tap * kGroup.inputs] = sums[tap / 2][i / 2][tap % 2 * 2 + i % 2];
    }
  }

 private:
  const Arguments& args_;
  const BoxWalk<kTile> walk_;
};

}  // namespace spotweld::cuda
