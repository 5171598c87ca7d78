#include <algorithm>

#include "cpu/cores.hpp"
#include "cpu/image.hpp"

namespace spotweld::cpu {

template <class T>
void compute(const Resampling& core, const Shape& shape, const Buffers& buffers, const Tile& tile,
             Scratch<T>& scratch) {
  const Image x(core.x, buffers);
  const auto& [down, across] = core.axes;
  const int64_t width = tile.columns.size();
  T* const values = scratch.left.data();
  T* const line = scratch.right.data();
  std::fill_n(scratch.results[0].data(), tile.size(), T{0});
  const Volume output = as_volume(as_planes(shape));
  Pixel pixel = pixel_at(output, tile.rows.begin);
  for (int64_t row = 0; row < tile.rows.size(); ++row, advance(output, pixel)) {
    T* const sums = &scratch.results[0][row * width];
    const auto h = static_cast<int>(pixel.h);
    const auto w = static_cast<int>(pixel.w);
    const Span rows = down.span(h, core.transposed);
    const Span columns = across.span(w, core.transposed);
    for (int r = rows.begin; r < rows.end; ++r) {
      std::fill_n(line, width, T{0});
      for (int s = columns.begin; s < columns.end; ++s) {
        x.read({pixel.n, 0, std::min<int64_t>(r, x.shape.h - 1), std::min<int64_t>(s, x.shape.w - 1)}, tile.columns,
               values);
        const T weight = across.weight<T>(w, s, core.transposed);
        for (int64_t i = 0; i < width; ++i) line[i] += weight * values[i];
      }
      const T weight = down.weight<T>(h, r, core.transposed);
      for (int64_t i = 0; i < width; ++i) sums[i] += weight * line[i];
    }
  }
}

template void compute(const Resampling&, const Shape&, const Buffers&, const Tile&, Scratch<float>&);
template void compute(const Resampling&, const Shape&, const Buffers&, const Tile&, Scratch<double>&);

}  // namespace spotweld::cpu
