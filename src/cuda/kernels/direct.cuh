// A convolution one element at a time, straight from global memory.
#pragma once

#include "numbers.cuh"

namespace spotweld::cuda {

/// The input that one tap of a filter reads for one output pixel, or zero.
template <StaticWindow kWindow, class Real, class T>
Real tap_input(const T* x, const auto& operand, const PixelGrid& output, int row, int tap, int channel) {
  const Image& image = operand.image;
  if constexpr (kWindow.is_matrix) return widen<Real>(x[row * image.strides[2] + channel]);
  constexpr Taps kH = kWindow.h;
  constexpr Taps kW = kWindow.w;
  const Pixel at = output.pixel(row);
  const Offset within = kWindow.tap(tap);
  const int h = at.h * kH.stride + within.h * kH.dilation + kH.offset;
  const int w = at.w * kW.stride + within.w * kW.dilation + kW.offset;
  Pixel source{at.n, h / kH.divisor, w / kW.divisor};
  if constexpr (kWindow.rank == 3) {
    const auto [n, d] = operand.depths.source(at.n, kWindow.d, within.d);
    if (d < 0) return 0;
    source.n = n;
    x += d * operand.slice_stride;
  }
  if (h % kH.divisor != 0 || w % kW.divisor != 0 || !image.extent.holds(source)) return 0;
  return widen<Real>(
      x[source.n * image.strides[0] + source.h * image.strides[1] + source.w * image.strides[2] + channel]);
}

/// One product without groups. `direct_arguments` declares its arguments.
template <class Arguments, StaticWindow kWindow>
struct DirectConv : Arguments {
  [[nodiscard]] __forceinline__ float sum(int row, int out) const {
    constexpr int kTaps = kWindow.taps();
    const auto& product = this->product;
    const int ins = product.depth.value;
    float total = 0;
#pragma unroll 1
    for (int tap = 0; tap < kTaps && total == total; ++tap) {
#pragma unroll 1
      for (int in = 0; in < ins && total == total; ++in) {
        const i64 weight =
            kWindow.transposed ? (i64(in) * kTaps + tap) * this->outs + out : (i64(out) * kTaps + tap) * ins + in;
        total +=
            widen<float>(product.w[weight]) * tap_input<kWindow, float>(product.x, product, this->output, row, tap, in);
      }
    }
    return total;
  }
};

}  // namespace spotweld::cuda
