#include <algorithm>
#include <array>

#include "cpu/cores.hpp"
#include "cpu/image.hpp"

namespace spotweld::cpu {
namespace {

template <class T>
void add_forward(const Patches& x, const Patches& w, const Tile& tile, Scratch<T>& scratch, Matrix<T> sum) {
  Parts(x.columns(), kTileSide).each([&](Range depth) {
    add_product(x.read({tile.rows, depth}, scratch.left.data()), w.read({tile.columns, depth}, scratch.right.data()),
                Transposed::Right, sum);
  });
}

template <class T>
void add_transposed(const Patches& dy, const Patches& w, const Tile& tile, Scratch<T>& scratch, Matrix<T> sum) {
  Parts(dy.columns(), kTileSide).each([&](Range depth) {
    add_product(dy.read({tile.rows, depth}, scratch.left.data()), w.read({depth, tile.columns}, scratch.right.data()),
                Transposed::Neither, sum);
  });
}

// Under a stride most pixels are out of a given tap's reach, so each tap multiplies only the rows that it read.
template <class T>
void add_transposed_tap(const Image& dy, const Patches& w, const Tap& tap, Range filter_columns, const Shape& shape,
                        Range rows, Scratch<T>& scratch, Matrix<T> sum) {
  std::array<Pixel, kTileSide> readers;
  std::array<T*, kTileSide> targets;
  int64_t count = 0;
  Pixel pixel = pixel_at(shape, rows.begin);
  for (int64_t i = 0; i < rows.size(); ++i, advance(shape, pixel)) {
    if (const auto reader = tap.reader(pixel, dy.shape)) {
      readers[count] = *reader;
      targets[count++] = sum.data + i * sum.stride;
    }
  }
  if (count == 0) return;

  const int64_t width = sum.columns;
  T* const product = scratch.product.data();
  for (int64_t i = 0; i < count; ++i) std::copy_n(targets[i], width, product + i * width);
  Parts(channels(dy.shape), kTileSide).each([&](Range depth) {
    for (int64_t i = 0; i < count; ++i) dy.read(readers[i], depth, &scratch.left[i * depth.size()]);
    add_product<T>({scratch.left.data(), count, depth.size(), depth.size()},
                   w.read({depth, filter_columns}, scratch.right.data()), Transposed::Neither,
                   {product, count, width, width});
  });
  for (int64_t i = 0; i < count; ++i) std::copy_n(product + i * width, width, targets[i]);
}

}  // namespace

template <class T>
void compute(const Convolution& core, const Shape& shape, const Buffers& buffers, const Tile& tile,
             Scratch<T>& scratch) {
  const Matrix<T> sum{scratch.results[0].data(), tile.rows.size(), tile.columns.size(), tile.columns.size()};
  std::fill_n(sum.data, tile.size(), T{0});
  for (const Product& product : core.products) {
    const Window& window = product.window;
    const Image x(product.x, buffers);
    const Patches w = Patches::of_filter(Image(product.w, buffers), window);
    if (!product.transposed) {
      add_forward(Patches(x, window, shape), w, tile, scratch, sum);
    } else if (window == Window{}) {
      add_transposed(Patches(x), w, tile, scratch, sum);
    } else {
      for (int64_t tap = 0; tap < taps(window); ++tap) {
        const Range columns{tap * channels(shape) + tile.columns.begin, tap * channels(shape) + tile.columns.end};
        add_transposed_tap(x, w, Tap(window, tap), columns, shape, tile.rows, scratch, sum);
      }
    }
  }
}

template void compute(const Convolution&, const Shape&, const Buffers&, const Tile&, Scratch<float>&);
template void compute(const Convolution&, const Shape&, const Buffers&, const Tile&, Scratch<double>&);

}  // namespace spotweld::cpu
