// Contractions of any type, window and strides, by gathered tiles and FMA, as cores of the streaming skeleton.
// A block takes a 32 x 32 tile, and four teams split its depth: a small tile with a long depth still fills the chip.
// A grouped convolution has little to share within a tile, so there each thread sums its own elements.
#pragma once

#include "direct.cuh"
#include "streaming.cuh"

namespace spotweld::cuda {

/// The rows of a tile that end up in a thread. Its column is its lane.
inline int own_row(int u) { return u * 8 + threadIdx.x / 32; }

template <class Real>
class TileProduct {
 public:
  static constexpr int kTeams = 4;
  static constexpr int kFetches = kPortableTile * kPortableDepth / kStreamingThreads;

  /// Adds `a(i, k) * b(j, k)` for k in [begin, end). The flags say which operands are contiguous along k.
  template <bool kDeepA, bool kDeepB, class A, class B>
  void add(int begin, int end, A a, B b) {
    auto& tiles = shared_as<Real[2][kPortableDepth][kPortablePitch]>();
    Real next[2][kFetches];
    const auto fetch = [&](int first) {
#pragma unroll
      for (int f = 0; f < kFetches; ++f) {
        const int k_a = first + depth_of<kDeepA>(f);
        const int k_b = first + depth_of<kDeepB>(f);
        next[0][f] = k_a < end ? a(index_of<kDeepA>(f), k_a) : 0;
        next[1][f] = k_b < end ? b(index_of<kDeepB>(f), k_b) : 0;
      }
    };
#pragma unroll 1
    for (int first = begin - kPortableDepth; first < end; first += kPortableDepth) {
      if (first >= begin) {
        __syncthreads();
#pragma unroll
        for (int f = 0; f < kFetches; ++f) {
          tiles[0][depth_of<kDeepA>(f)][index_of<kDeepA>(f)] = next[0][f];
          tiles[1][depth_of<kDeepB>(f)][index_of<kDeepB>(f)] = next[1][f];
        }
        __syncthreads();
      }
      fetch(first + kPortableDepth);
      if (first >= begin) multiply(tiles);
    }
  }

  /// Adds the teams' sums up, and hands each thread its column's rows.
  template <class Result, int kCount>
  void finish(Result (&in)[kPortableRows][1][kCount]) const {
    auto& totals = shared_as<Real[kTeams][kPortableTile][kPortablePitch]>();
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 4; ++i) store_vector(&totals[team()][row() + i][column()], sums_[i]);
    __syncthreads();
#pragma unroll
    for (int u = 0; u < 4; ++u) {
      Real total = 0;
#pragma unroll
      for (int t = 0; t < kTeams; ++t) total += totals[t][own_row(u)][threadIdx.x % 32];
      in[u][0][0] = total;
    }
  }

 private:
  static int team() { return threadIdx.x / 64; }
  static int row() { return threadIdx.x % 64 / 8 * 4; }
  static int column() { return threadIdx.x % 8 * 4; }

  // Either way, a warp reads whole sectors and writes to 32 banks.
  template <bool kDeep>
  static int depth_of(int fetch) {
    return kDeep ? threadIdx.x / 32 * 8 + threadIdx.x % 8 : threadIdx.x / 32 + 8 * fetch;
  }
  template <bool kDeep>
  static int index_of(int fetch) {
    return kDeep ? threadIdx.x % 32 / 8 + 4 * fetch : threadIdx.x % 32;
  }

  void multiply(const Real (&tiles)[2][kPortableDepth][kPortablePitch]) {
#pragma unroll 2
    for (int step = 0; step < kPortableDepth / kTeams; ++step) {
      Real a[4];
      Real b[4];
      load_vector(&tiles[0][step * kTeams + team()][row()], a);
      load_vector(&tiles[1][step * kTeams + team()][column()], b);
#pragma unroll
      for (int i = 0; i < 16; ++i) sums_[i / 4][i % 4] += a[i / 4] * b[i % 4];
    }
  }

  Real sums_[4][4] = {};
};

/// Sums of int8 are exact.
template <class T, class Real>
using SumOf = typename List<Real, int>::template At<kSame<T, i8>>;

/// Each batch's rows start on a new tile.
template <class X, class Arguments, bool kIsGrouped, StaticWindow... kWindows>
struct PortableConv : Arguments {
  using Arguments::rows, Arguments::tiles;

  /// A patch is a warp's rows of a tile.
  [[nodiscard]] int patch_row(int patch, int u) const {
    const auto [batch, tile] = tiles.divide(patch / 8);
    const int row = tile * kPortableTile + own_row(u);
    return row < rows ? batch * rows + row : -1;
  }

  template <int kWidth>
  struct Thread {
    Thread(const PortableConv& core, const Sweep&, int column) : core(core), column(column) {}

    template <class Real, int kCount>
    void compute(const Cursor<kPortableRows>& cursor, Real (&in)[kPortableRows][1][kCount]) const {
      const auto* product = core.products;
      if constexpr (kIsGrouped) {
        sum_group<kWindows..., SumOf<X, Real>>(*product, cursor, in);
      } else {
        TileProduct<SumOf<X, Real>> tile;
        (add<kWindows>(tile, *product++, cursor), ...);
        tile.finish(in);
      }
    }

    /// Of one batch's or group's filter.
    template <StaticWindow kWindow, class Sum>
    Sum weight(const auto& product, int filter, int out, int tap, int in) const {
      constexpr int kTaps = kWindow.taps();
      const int outs = core.channels.value;
      const int ins = product.depth.value;
      return widen<Sum>(product.w[kWindow.transposed ? ((i64(filter) * ins + in) * kTaps + tap) * outs + out
                                                     : ((i64(filter) * outs + out) * kTaps + tap) * ins + in]);
    }

    template <StaticWindow kWindow, class Sum>
    void add(TileProduct<Sum>& tile, const auto& product, const Cursor<kPortableRows>& cursor) const {
      constexpr int kTaps = kWindow.taps();
      const QuotientAndRest place = core.tiles.divide(cursor.first_row / 8);
      const auto split = [&](int k) { return kTaps == 1 ? QuotientAndRest{0, k} : product.depth.divide(k); };
      const auto input = [&](int i, int k) {
        const auto [tap, channel] = split(k);
        const int row = place.quotient * core.rows + min(place.rest * kPortableTile + i, core.rows - 1);
        return tap_input<kWindow, Sum>(product.x, product, core.output, row, tap, channel);
      };
      const auto filter = [&](int j, int k) {
        const auto [tap, channel] = split(k);
        return weight<kWindow, Sum>(product, place.quotient, min(cursor.first_column + j, core.channels.value - 1), tap,
                                    channel);
      };
      tile.template add<true, !kWindow.transposed>(0, kTaps * product.depth.value, input, filter);
    }

    template <StaticWindow kWindow, class Sum, class Inputs>
    void sum_group(const auto& product, const Cursor<kPortableRows>& cursor, Inputs& in) const {
      const auto [group, out] = core.channels.divide(column);
      Sum sums[kPortableRows] = {};
#pragma unroll 1
      for (int tap = 0; tap < kWindow.taps(); ++tap) {
#pragma unroll 2
        for (int channel = 0; channel < product.depth.value; ++channel) {
          const Sum w = weight<kWindow, Sum>(product, group, out, tap, channel);
#pragma unroll
          for (int u = 0; u < kPortableRows; ++u) {
            sums[u] += w * tap_input<kWindow, Sum>(product.x, product, core.output, cursor.rows[u], tap,
                                                   group * product.depth.value + channel);
          }
        }
      }
#pragma unroll
      for (int u = 0; u < kPortableRows; ++u) in[u][0][0] = sums[u];
    }

    const PortableConv& core;
    int column;
  };
};

/// Its rows are the filters, its columns the taps' channels, and each of the sweep's slices sums one range of pixels.
template <class T, class Arguments, bool kIsGrouped, StaticWindow kWindow>
struct PortableWgrad : Arguments {
  template <int kWidth>
  struct Thread {
    Thread(const PortableWgrad& core, const Sweep&, int /*column*/) : core(core) {}

    template <class Real, int kCount>
    void compute(const Cursor<kPortableRows>& cursor, Real (&in)[kPortableRows][1][kCount]) const {
      const auto filter = [&](int i) { return min(cursor.first_row + i, core.filters - 1); };
      const auto gradient = [&](int i, int pixel) { return widen<Real>(core.dy[pixel * core.dy_pitch + filter(i)]); };
      const auto input = [&](int j, int pixel, int group = 0) {
        const int columns = kWindow.taps() * core.channels.value;
        const auto [tap, channel] = core.channels.divide(min(cursor.first_column + j, columns - 1));
        return tap_input<kWindow, Real>(core.x, core, core.output, pixel, tap, group * core.channels.value + channel);
      };
      const int begin = cursor.slice * core.pixels_per_slice;
      const int end = begin + min(core.pixels_per_slice, core.pixels - begin);
      if constexpr (kIsGrouped) {
#pragma unroll
        for (int u = 0; u < kPortableRows; ++u) {
          const int group = core.group_filters.divide(filter(own_row(u))).quotient;
          Real sum = 0;
#pragma unroll 4
          for (int pixel = begin; pixel < end; ++pixel)
            sum += gradient(own_row(u), pixel) * input(threadIdx.x % 32, pixel, group);
          in[u][0][0] = sum;
        }
      } else {
        TileProduct<Real> tile;
        tile.template add<false, false>(begin, end, gradient, input);
        tile.finish(in);
      }
    }

    const PortableWgrad& core;
  };
};

}  // namespace spotweld::cuda
