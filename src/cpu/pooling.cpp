#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "cpu/cores.hpp"
#include "cpu/image.hpp"
#include "cpu/interpreter.hpp"

namespace spotweld::cpu {
namespace {

static_assert(kTileSide <= kSpan, "a prologue takes a tile's row at once");

// PyTorch's rule: a later value wins if it is greater, or NaN.
template <class T>
void keep_greater(const T* values, T tap, int64_t count, T* __restrict maxima, T* __restrict argmax) {
  for (int64_t i = 0; i < count; ++i) {
    const bool wins = values[i] > maxima[i] || std::isnan(values[i]);
    maxima[i] = wins ? values[i] : maxima[i];
    argmax[i] = wins ? tap : argmax[i];
  }
}

bool reads_fp32(const Pooling& core, const Buffers& buffers) {
  const Program& prologue = core.prologue;
  const int load = core.value - prologue.first_load();
  return load < length(prologue.loads) && buffers[prologue.loads[load].buffer].dtype == DType::Float32;
}

}  // namespace

template <class T>
void compute(const Pooling& core, const Shape& shape, const Buffers& buffers, const Tile& tile, Scratch<T>& scratch) {
  Interpreter<T> prologue(core.prologue, core.input, buffers);
  const int64_t width = tile.columns.size();
  const Volume input = as_volume(core.input);
  const Volume output = as_volume(shape);
  const bool in_fp32 = reads_fp32(core, buffers);  // As PyTorch sums them, also under an epilogue in fp64.
  Pixel pixel = pixel_at(output, tile.rows.begin);
  for (int64_t row = 0; row < tile.rows.size(); ++row, advance(output, pixel)) {
    T* const pooled = &scratch.results[0][row * width];
    T* const argmax = &scratch.results[1][row * width];
    std::fill_n(pooled, width, core.maximum ? -std::numeric_limits<T>::infinity() : 0);
    std::fill_n(argmax, width, T{0});
    bool first = true;
    for (int64_t tap = 0; tap < taps(core.window); ++tap) {
      const auto source = Tap(core.window, tap).source(pixel, input);
      if (!source) continue;
      prologue.run(row_of(input, *source) * input.c + tile.columns.begin, width);
      const T* const values = prologue[core.value];
      if (core.maximum) {
        // Where every value is -inf none wins, and the tap must still be a real one.
        if (std::exchange(first, false)) std::fill_n(argmax, width, static_cast<T>(tap));
        keep_greater(values, static_cast<T>(tap), width, pooled, argmax);
      } else if (in_fp32) {
        for (int64_t i = 0; i < width; ++i) pooled[i] = static_cast<float>(pooled[i] + values[i]);
      } else {
        for (int64_t i = 0; i < width; ++i) pooled[i] += values[i];
      }
    }
  }
}

template <class T>
void compute(const PoolingGradient& core, const Shape& shape, const Buffers& buffers, const Tile& tile,
             Scratch<T>& scratch) {
  const Image dy(core.dy, buffers);
  const Volume input = as_volume(shape);
  const int64_t width = tile.columns.size();
  T* const values = scratch.left.data();
  T* const chosen = scratch.right.data();
  std::fill_n(scratch.results[0].data(), tile.size(), T{0});
  for (int64_t index = 0; index < taps(core.window); ++index) {
    const Tap tap(core.window, index);
    Pixel pixel = pixel_at(input, tile.rows.begin);
    for (int64_t row = 0; row < tile.rows.size(); ++row, advance(input, pixel)) {
      const auto reader = tap.reader(pixel, dy.shape);
      if (!reader) continue;
      dy.read(*reader, tile.columns, values);
      if (core.argmax) {
        Image(*core.argmax, buffers).read(*reader, tile.columns, chosen);
        for (int64_t i = 0; i < width; ++i) values[i] = chosen[i] == static_cast<T>(index) ? values[i] : 0;
      }
      T* const sums = &scratch.results[0][row * width];
      for (int64_t i = 0; i < width; ++i) sums[i] += values[i];
    }
  }
}

template void compute(const Pooling&, const Shape&, const Buffers&, const Tile&, Scratch<float>&);
template void compute(const Pooling&, const Shape&, const Buffers&, const Tile&, Scratch<double>&);
template void compute(const PoolingGradient&, const Shape&, const Buffers&, const Tile&, Scratch<float>&);
template void compute(const PoolingGradient&, const Shape&, const Buffers&, const Tile&, Scratch<double>&);

}  // namespace spotweld::cpu
