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
void add_transposed_tap(const Image& dy, const Patches& w, const Term& term, int64_t index, const Volume& shape,
                        const Tile& tile, Scratch<T>& scratch, Matrix<T> sum) {
  const Tap tap(term.window, index);
  const Range rows = tile.rows;
  const int64_t tap_column = index * w.columns() / taps(term.window);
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
  Parts(dy.shape.c, kTileSide).each([&](Range depth) {
    for (int64_t i = 0; i < count; ++i) dy.read(readers[i], depth, &scratch.left[i * depth.size()]);
    const Tile weights =
        term.swapped ? Tile{tile.columns, depth.from(-tap_column)} : Tile{depth, tile.columns.from(-tap_column)};
    add_product<T>({scratch.left.data(), count, depth.size(), depth.size()}, w.read(weights, scratch.right.data()),
                   term.swapped ? Transposed::Right : Transposed::Neither, {product, count, width, width});
  });
  for (int64_t i = 0; i < count; ++i) std::copy_n(product + i * width, width, targets[i]);
}

/// Of one group or batch, whose columns start at 0.
template <class T>
void add_term(const Image& x, const Patches& w, const Term& term, const Shape& shape, const Tile& tile,
              Scratch<T>& scratch, Matrix<T> sum) {
  if (!term.transposed) return add_forward(Patches(x, term.window, shape), w, tile, scratch, sum);
  if (term.window.empty()) return add_transposed(Patches(x), w, tile, scratch, sum);
  for (int64_t tap = 0; tap < taps(term.window); ++tap)
    add_transposed_tap(x, w, term, tap, as_volume(shape), tile, scratch, sum);
}

/// Calls `f(index, overlap)` for each of the consecutive ranges of `size` that `range` overlaps.
template <class F>
void each_overlap(Range range, int64_t size, F f) {
  for (int64_t i = range.begin / size; i * size < range.end; ++i) {
    f(i, Range{std::max(range.begin, i * size), std::min(range.end, (i + 1) * size)});
  }
}

/// Whether sums of int8 products could outgrow the integers that fp32 holds.
bool outgrows_fp32(const Convolution& core, const Buffers& buffers) {
  int64_t depth = 0;
  for (const Product& product : core.products)
    depth += taps(product.window) * channels(product.x.shape) / product.groups;
  return buffers[core.products[0].x.access.buffer].dtype == DType::Int8 && depth > 1024;
}

}  // namespace

template <class T>
void compute(const Convolution& core, const Shape& shape, const Buffers& buffers, const Tile& tile,
             Scratch<T>& scratch) {
  T* const sums = scratch.results[0].data();
  if (std::is_same_v<T, float> && outgrows_fp32(core, buffers)) {
    auto& wide = Scratch<double>::of_this_thread();
    compute(core, shape, buffers, tile, wide);
    std::copy_n(wide.results[0].data(), tile.size(), sums);
    return;
  }
  std::fill_n(sums, tile.size(), T{0});
  const int64_t pitch = tile.columns.size();
  for (const Product& product : core.products) {
    const int64_t width = channels(shape) / product.groups;
    each_overlap(tile.rows, spotweld::rows(shape) / product.batches, [&](int64_t batch, Range rows) {
      each_overlap(tile.columns, width, [&](int64_t group, Range columns) {
        const Operand x = group_of(product.x, group, product.groups);
        const Operand w = part_of(product.w, 0, batch * product.groups + group, product.batches * product.groups);
        T* const corner = sums + (rows.begin - tile.rows.begin) * pitch + (columns.begin - tile.columns.begin);
        add_term<T>(Image(x, buffers), Patches::of_filter(Image(w, buffers)), product, shape,
                    {rows, columns.from(group * width)}, scratch, {corner, rows.size(), columns.size(), pitch});
      });
    });
  }
}

template void compute(const Convolution&, const Shape&, const Buffers&, const Tile&, Scratch<float>&);
template void compute(const Convolution&, const Shape&, const Buffers&, const Tile&, Scratch<double>&);

}  // namespace spotweld::cpu
