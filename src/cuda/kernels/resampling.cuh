// Resampling and its transpose, as a core of the streaming skeleton. Both gather, so nothing is added in memory.
#pragma once

#include "axis_map.cuh"
#include "streaming.cuh"

namespace spotweld::cuda {

using spotweld::AxisMap, spotweld::Sampler, spotweld::Sampling;  // For the generated code.

/// A thread has a patch of pixels, which share their spans and weights.
template <class Arguments, Sampler kDown, Sampler kAcross, bool kTransposed, int kPatchHeight, int kPatchWidth>
struct Resampling : Arguments {
  using Arguments::output, Arguments::patches;

  [[nodiscard]] Pixel corner(int patch) const {
    const auto [n, h, w] = patches.pixel(patch);
    return {n, h * kPatchHeight, w * kPatchWidth};
  }

  /// Of a patch's u-th pixel; -1 past the image's edge.
  [[nodiscard]] int patch_row(int patch, int u) const {
    const auto [n, h, w] = corner(patch);
    const Pixel at{n, h + u / kPatchWidth, w + u % kPatchWidth};
    return output.holds(at) ? output.row(at) : -1;
  }

  /// One instruction, since the pitch has 32 bits and counts bytes.
  template <class T>
  static const T* step(const T* from, u32 count, u32 pitch) {
    return reinterpret_cast<const T*>(reinterpret_cast<const u8*>(from) + u64(count) * pitch);
  }

  template <int kWidth>
  struct Thread {
    Thread(const Resampling& core, const Sweep&, int column)
        : core(core),
          down{kDown, core.down.inputs, core.down.outputs, core.down.scale},
          across{kAcross, core.across.inputs, core.across.outputs, core.across.scale},
          column(column) {}

    template <class Real, int kUnroll, int kCount>
    __forceinline__ void compute(const Cursor<kUnroll>& cursor, Real (&in)[kUnroll][kWidth][kCount]) const {
      static_assert(kUnroll == kPatchHeight * kPatchWidth);
      const Pixel corner = core.corner(cursor.patch);
      const auto* image = core.x + corner.n * core.image_stride + column;
      if constexpr (kTransposed || kDown.kind == Sampling::Area || kAcross.kind == Sampling::Area) {
        sum_spans(image, corner.h, corner.w, in);
      } else {
        // Past the edge a pixel still has taps inside the image.
#pragma unroll
        for (int u = 0; u < kUnroll; ++u) sample(image, corner.h + u / kPatchWidth, corner.w + u % kPatchWidth, in[u]);
      }
    }

    /// One or two taps on each axis: no loop, so a whole patch's loads are in flight together.
    template <class T, class Real, int kCount>
    __forceinline__ void sample(const T* image, int h, int w, Real (&in)[kWidth][kCount]) const {
      constexpr int kRows = kDown.kind == Sampling::Linear ? 2 : 1;
      constexpr int kColumns = kAcross.kind == Sampling::Linear ? 2 : 1;
#pragma unroll
      for (int tap = 0; tap < kRows * kColumns; ++tap) {
        const int r = down.source(h) + tap / kColumns;
        const int s = across.source(w) + tap % kColumns;
        const Real weight = down.weight<Real>(h, r, false) * across.weight<Real>(w, s, false);
        Real values[kWidth];
        const T* line = step(image, min(r, down.inputs - 1), core.line_pitch);
        load_vector(step(line, min(s, across.inputs - 1), core.pixel_pitch), values);
#pragma unroll
        for (int i = 0; i < kWidth; ++i) in[i][0] = tap == 0 ? weight * values[i] : in[i][0] + weight * values[i];
      }
    }

    /// Any number of taps, in strips of columns whose weights are computed once. The patch's pixels lie above each
    /// other, and share the sum of each line of a strip.
    template <class T, class Real, int kCount>
    __forceinline__ void sum_spans(const T* image, int h, int w, Real (&in)[kPatchHeight][kWidth][kCount]) const {
      constexpr int kStrip = kAcross.kind == (kTransposed ? Sampling::Linear : Sampling::Area) ? 4 : 2;
      static_assert(kTransposed || (kDown.kind != Sampling::Linear && kAcross.kind != Sampling::Linear),
                    "no tap is clamped");
      const Span columns = across.span(w, kTransposed);
      Span rows[kPatchHeight];
#pragma unroll
      for (int u = 0; u < kPatchHeight; ++u) {
        rows[u] = down.span(min(h + u, core.output.height - 1), kTransposed);
#pragma unroll
        for (int i = 0; i < kWidth; ++i) in[u][i][0] = 0;
      }

#pragma unroll 1
      for (int left = columns.begin; left < columns.end; left += kStrip) {
        Real weights[kStrip];
        const T* tops[kStrip];
#pragma unroll
        for (int k = 0; k < kStrip; ++k) {
          const int s = min(left + k, columns.end - 1);
          weights[k] = across.weight<Real>(w, s, kTransposed);
          tops[k] = step(image, s, core.pixel_pitch);
        }
#pragma unroll 2
        for (int r = rows[0].begin; r < rows[kPatchHeight - 1].end; ++r) {
          Real values[kStrip][kWidth];
#pragma unroll
          for (int k = 0; k < kStrip; ++k) load_vector(step(tops[k], r, core.line_pitch), values[k]);
          // Taps outside a span are skipped: a weight of 0 would make NaN of an infinity.
          Real line[kWidth];
#pragma unroll
          for (int i = 0; i < kWidth; ++i) {
            line[i] = weights[0] * values[0][i];
#pragma unroll
            for (int k = 1; k < kStrip; ++k) {
              if (left + k < columns.end) line[i] += weights[k] * values[k][i];
            }
          }
#pragma unroll
          for (int u = 0; u < kPatchHeight; ++u) {
            const Real weight = down.weight<Real>(h + u, r, kTransposed);
#pragma unroll
            for (int i = 0; i < kWidth; ++i) {
              if ((rows[u].begin <= r) & (r < rows[u].end)) in[u][i][0] += weight * line[i];
            }
          }
        }
      }
    }

    const Resampling& core;
    const AxisMap down;
    const AxisMap across;
    int column;
  };
};

}  // namespace spotweld::cuda
