// A grouped convolution or its transpose. A warp multiplies one group at a time, with pixels as the rows and pairs of
// pieces as the depth. The sums pass through shared memory to threads with 8 channels each.
//
// Where groups share a piece, zeros in the weights keep them apart. But zero times an Inf or a NaN is NaN, so a warp
// that finds a NaN among its sums multiplies again, group by group and with the others' inputs masked.
#pragma once

#include "grouped.cuh"
#include "strip.cuh"

namespace spotweld::cuda {

template <class T, class Arguments, StaticWindow kWindow, Group kGroup, GroupedTile kTile>
class GroupedConv {
  static constexpr GroupedConvLayout kLayout{kWindow, kGroup, kTile};
  static constexpr int kThreads = 32 * kTile.warps;
  static constexpr int kAcross = kLayout.across;
  static constexpr int kDown = kLayout.down;
  static constexpr int kStrip = kLayout.strip;
  static constexpr int kStrips = kLayout.strips(kTile);
  static constexpr bool kSharesPieces = kGroup.inputs % 8 != 0;
  static_assert(kTile.groups * kGroup.inputs % 8 == 0 && kTile.groups * kGroup.outputs % 8 == 0);

  using Program = decltype(Arguments::epilogue);
  using Output = Strip<Program, 8, kStrip, kWindow.w.divisor>;
  using Sums = float[kLayout.bands][kTile.slabs][4];

 public:
  using Shared = Vector<u32, 4>[kLayout.size];

  __forceinline__ explicit GroupedConv(const Arguments& args) : args_(args), walk_(args.grid) {}

  __forceinline__ void run() const {
    const Program& program = args_.epilogue;
    const int across = threadIdx.x % kAcross;
    const int down = threadIdx.x / kAcross;
    const int first_column = walk_.first_group * kGroup.outputs;
    const bool is_active = down < kDown && 8 * across < walk_.groups * kGroup.outputs;
    const int column = first_column + (is_active ? 8 * across : 0);

    if constexpr (kSharesPieces) walk_.clear(kLayout.sums);
    await_previous_kernel();
    const typename Output::Columns columns(program, kNoSweep, column);
    Results<typename Program::Reductions, 8> results;
    const auto load = [&](Pixel first, int stage) {
      walk_.template copy<kLayout.x, kGroup.inputs>(args_.x, first, stage * kStage);
    };
    const auto use = [&](Pixel first, int stage) {
#pragma unroll 1
      for (int phase = 0; phase < kPhases; ++phase) {
        Output outputs[kStrips];
        bool inside[kStrips][kStrip];
#pragma unroll
        for (int i = 0; i < kStrips; ++i) {
          const Extent& extent = args_.grid.output;
          const Pixel at = output_pixel(first, (down + i * kDown) * kStrip, phase);
          const bool starts_inside = is_active && (down + i * kDown) * kStrip < kPixels && extent.holds(at);
#pragma unroll
          for (int j = 0; j < kStrip; ++j) inside[i][j] = starts_inside && at.w + j * kWindow.w.divisor < extent.width;
          outputs[i].fetch(program, starts_inside ? extent.row(at) : 0, 0, column, inside[i]);
        }
        if (phase > 0) __syncthreads();
        multiply(stage, phase);
        __syncthreads();
#pragma unroll
        for (int i = 0; i < kStrips; ++i) {
          if (!inside[i][0]) continue;
          float sums[kStrip][8];
#pragma unroll
          for (int j = 0; j < 2 * kStrip; ++j) {
            const auto four = *reinterpret_cast<const Vector<float, 4>*>(
                sum_at((down + i * kDown) * kStrip + j / 2, 8 * across + j % 2 * 4));
#pragma unroll
            for (int k = 0; k < 4; ++k) sums[j / 2][j % 2 * 4 + k] = four.values[k];
          }
          outputs[i].finish(program, columns, column, inside[i], sums, results);
        }
      }
    };
    walk_.run(
        load, [&] { copy_weights(); }, use);
    const Sharing sharing{kAcross, kDown, first_column, walk_.groups * kGroup.outputs};
    store_parts<kThreads>(program, results, sharing, walk_.row_block, args_.grid.row_blocks);
  }

 private:
  static constexpr int kStage = kLayout.x.size();
  static constexpr int kPhases = kWindow.phases();
  static constexpr int kPixels = kTile.pixels();
  static constexpr int kTaps = kWindow.taps();

  __forceinline__ static Pixel output_pixel(Pixel first, int index, int phase) {
    constexpr GroupedTile kOwn = kTile;
    const Pixel own = kOwn.pixel(index);
    return {first.n + own.n, (first.h + own.h) * kWindow.h.divisor + phase / kWindow.w.divisor,
            (first.w + own.w) * kWindow.w.divisor + phase % kWindow.w.divisor};
  }

  __forceinline__ static float* sum_at(u32 pixel, u32 channel) {
    const int piece = kLayout.sums + channel / 4 % 2 * kLayout.sums_plane + pixel * kLayout.sums_pitch + channel / 8;
    return &shared_as<float>() + 4 * piece + channel % 4;
  }

  /// A filter keeps its layout, but each tap starts a piece. Channels that are summed lie in it as they do in x's.
  __forceinline__ void copy_weights() const {
    constexpr int kFilters = kWindow.transposed ? kGroup.inputs : kGroup.outputs;
    constexpr int kLength = kWindow.transposed ? kGroup.outputs : kGroup.inputs;
    constexpr int kAtOnce = (kLength | 8) & -(kLength | 8);
    using Run = Vector<u16, kAtOnce>;
    const auto* from = reinterpret_cast<const Run*>(args_.w + i64(walk_.first_group) * kFilters * kTaps * kLength);
#pragma unroll 6
    for (u32 i = threadIdx.x; i < walk_.groups * kFilters * kTaps * kLength / kAtOnce; i += kThreads) {
      const u32 filter = i * kAtOnce / (kTaps * kLength);
      const int piece =
          kLayout.weights + filter * kLayout.filter_pitch + i * kAtOnce / kLength % kTaps * kLayout.tap_pitch;
      const int channel =
          (kWindow.transposed ? filter / kFilters % kLayout.bundle * kLength : filter / kFilters * kLength % 8) +
          i * kAtOnce % kLength;
      *reinterpret_cast<Run*>(&shared_as<u16>() + 8 * piece + channel) = from[i];
    }
  }

  /// What a lane reads for the first tap.
  struct Rows {
    u32 filters;
    u32 pixels[kTile.slabs];
  };

  __forceinline__ void multiply(int stage, int phase) const {
    constexpr InputBox kBox = kLayout.x;
    constexpr GroupedTile kOwn = kTile;
    constexpr int kTeam = kOwn.team();
    static_assert(kTile.warps % kTeam == 0);
    const int first_slab = threadIdx.x / 32 % kTeam * kTile.slabs;
#pragma unroll 1
    for (int group = threadIdx.x / 32 / kTeam * kLayout.bundle; group < walk_.groups;
         group += kTile.warps / kTeam * kLayout.bundle) {
      const int first_piece = group * kGroup.inputs / 8;
      const int first_filter = kWindow.transposed ? 8 * first_piece : group * kGroup.outputs;
      Rows rows{.filters = piece_address(kLayout.weights + (first_filter + threadIdx.x % 8) * kLayout.filter_pitch)};
#pragma unroll
      for (int i = 0; i < kTile.slabs; ++i) {
        const Pixel own = kOwn.pixel(min(16 * (first_slab + i) + threadIdx.x % 16, kPixels - 1));
        rows.pixels[i] = piece_address(kBox.corner(own)) + 16 * (stage * kStage + first_piece);
        asm volatile("" : "+r"(rows.pixels[i]));  // Or each tap's address would take a register for life.
      }
      asm volatile("" : "+r"(rows.filters));

      Sums sums;
      sum_phase<false>(sums, rows, phase, group, 0);
      if (!kSharesPieces || !has_nan(sums)) {
        store_sums(sums, first_slab, group, 0, kLayout.bundle);
        continue;
      }
#pragma unroll 1
      for (int member = 0; member < kLayout.bundle; ++member) {
        sum_phase<true>(sums, rows, phase, group, member);
        store_sums(sums, first_slab, group, member, 1);
      }
    }
  }

  __forceinline__ static bool has_nan(const Sums& sums) {
    bool found = false;
#pragma unroll
    for (int i = 0; i < kLayout.bands * kTile.slabs * 2; ++i) {
      const float(&four)[4] = sums[i / 2 / kTile.slabs][i / 2 % kTile.slabs];
      found |= (four[i % 2 * 2] != four[i % 2 * 2]) | (four[i % 2 * 2 + 1] != four[i % 2 * 2 + 1]);
    }
    return __ballot_sync(kAllLanes, found) != 0;
  }

  /// Of `count` groups, from the bundle's `member` on.
  __forceinline__ static void store_sums(const Sums& sums, int first_slab, int bundle, int member, int count) {
    constexpr int kSlabs = kTile.all_slabs();
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < kLayout.bands * kTile.slabs * 2; ++i) {
      const int slab = i / 2 % kTile.slabs;
      const int band = i / 2 / kTile.slabs;
      const float pair[2] = {sums[band][slab][i % 2 * 2], sums[band][slab][i % 2 * 2 + 1]};
      const int output = 8 * band + lane % 4 * 2;
      const auto is_own = [&](int e) { return u32(output + e - member * kGroup.outputs) < count * kGroup.outputs; };
      const auto target = [&](int e) {
        return sum_at(16 * first_slab + lane / 4, bundle * kGroup.outputs + lane % 4 * 2 + e) +
               4 * ((16 * slab + i % 2 * 8) * kLayout.sums_pitch + band);
      };
      if (kSlabs % kTile.slabs != 0 && first_slab + slab >= kSlabs) continue;
      if constexpr (kGroup.outputs % 2 == 0) {
        if (is_own(0)) store_vector(target(0), pair);
      } else {
        if (is_own(0)) *target(0) = pair[0];
        if (is_own(1)) *target(1) = pair[1];
      }
    }
  }

  template <bool kAlone>
  __forceinline__ static void sum_phase(Sums& sums, const Rows& rows, int phase, int bundle, int member) {
#pragma unroll
    for (int i = 0; i < kLayout.bands * kTile.slabs * 4; ++i) sums[i / 4 / kTile.slabs][i / 4 % kTile.slabs][i % 4] = 0;
    unrolled<kPhases>([&]<int kPhase>() {
      if (phase == kPhase) add_taps<kPhase, kAlone>(sums, rows, bundle, member);
    });
  }

  /// One piece of a group's inputs under one tap: half of a product's depth.
  struct Unit {
    int piece;
    int x;  // Its offsets in shared memory.
    int w;
    bool exists;
  };

  /// Past the last it gives the last again.
  static constexpr Unit unit(int phase, int index) {
    Unit found{};
    for (int i = 0; i < kTaps * kLayout.depth && index >= 0; ++i) {
      const int tap = i / kLayout.depth;
      const int piece = i % kLayout.depth;
      if (kLayout.x.shift(tap, phase) < 0) continue;
      found = {piece, kLayout.x.shift(tap, phase) + piece,
               tap * kLayout.tap_pitch + piece * (kWindow.transposed ? 8 * kLayout.filter_pitch : 1), index-- == 0};
    }
    return found;
  }

  /// The bits of a lane's two channels that belong to a member of a bundle, in one of the pieces that it touches.
  __forceinline__ static u32 mask(int bundle, int member, Unit unit) {
    if (!unit.exists || !kSharesPieces) return unit.exists ? ~0u : 0;
    const u32 channel = 8 * unit.piece + threadIdx.x % 4 * 2 - bundle * kGroup.inputs % 8 - member * kGroup.inputs;
    return (channel < kGroup.inputs ? 0xffff : 0) | (channel + 1 < kGroup.inputs ? 0xffff0000 : 0);
  }

  template <int kPhase, bool kAlone>
  __forceinline__ static void add_taps(Sums& sums, const Rows& rows, int bundle, int member) {
    const int lane = threadIdx.x % 32;
    unrolled<(kTaps * kLayout.depth + 1) / 2>([&]<int kPair>() {
      constexpr Unit kFirst = unit(kPhase, 2 * kPair);
      constexpr Unit kSecond = unit(kPhase, 2 * kPair + 1);
      if constexpr (kFirst.exists) {
        const u32 first = kAlone ? mask(bundle, member, kFirst) : ~0u;
        const u32 second = kAlone || !kSecond.exists ? mask(bundle, member, kSecond) : ~0u;
        u32 x[kTile.slabs][4];
#pragma unroll
        for (int i = 0; i < kTile.slabs; ++i)
          read_matrices<false>(rows.pixels[i] + lane / 16 * 16 * (kSecond.x - kFirst.x) + 16 * kFirst.x, x[i]);
#pragma unroll
        for (int band = 0; band < kLayout.bands; ++band) {
          const int offset = kFirst.w + (kWindow.transposed ? band : 8 * band * kLayout.filter_pitch);
          u32 w[2];
          read_matrices<kWindow.transposed>(rows.filters + lane / 8 % 2 * 16 * (kSecond.w - kFirst.w) + 16 * offset, w);
          const int owner = kLayout.bundle == 1 ? 0 : (8 * band + lane / 4) / kGroup.outputs;
          w[0] &= mask(bundle, owner, kFirst);
          w[1] &= mask(bundle, owner, kSecond);
#pragma unroll
          for (int j = 0; j < kTile.slabs; ++j)
            multiply_bands<T, T>(sums[band][j], {x[j][0] & first, x[j][1] & first, x[j][2] & second, x[j][3] & second},
                                 w);
        }
      }
    });
  }

  const Arguments& args_;
  const BoxWalk<kTile> walk_;
};

}  // namespace spotweld::cuda
