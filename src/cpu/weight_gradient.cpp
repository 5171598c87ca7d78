#include <algorithm>
#include <memory>
#include <vector>

#include "cpu/cores.hpp"
#include "cpu/image.hpp"

namespace spotweld::cpu {
namespace {

// A small filter has too few tiles to share out, so its pixels are split as well, into about this many tasks in all.
constexpr int64_t kTasks = 32;
constexpr int64_t kFewestPixels = 4 * kTileSide;

}  // namespace

template <class T>
void run_weight_gradient(const WeightGradient& core, const Buffers& buffers) {
  const int64_t filters = channels(core.dy.shape) / core.groups;
  const int64_t width = taps(core.window) * channels(core.x.shape) / core.groups;
  const Tiling tiling{core.groups, Parts(filters, kTileSide), Parts(width, kTileSide)};
  const int64_t size = core.groups * filters * width;
  const int64_t depth = rows(core.dy.shape);
  const Parts slices(depth, std::max(kFewestPixels, ceil_div(depth, ceil_div(kTasks, tiling.count()))));

  const Array result = buffers[core.result];
  const bool split = slices.count() != 1;
  const auto storage = std::make_unique_for_overwrite<T[]>(split ? slices.count() * size : 0);
  const Array partials = split ? Array{reinterpret_cast<std::byte*>(storage.get()), dtype_of<T>} : result;

  parallel_for(slices.count() * tiling.count(), [&](int64_t task) {
    const int64_t slice = task / tiling.count();
    const Tile tile = tiling[task % tiling.count()];
    const int64_t group = tile.rows.begin / filters;
    const Operand x_part = group_of(core.x, group, core.groups);
    const Operand dy_part = group_of(core.dy, group, core.groups);
    const Patches x(Image(x_part, buffers), core.window, core.dy.shape);
    const Patches dy(Image(dy_part, buffers));
    auto& scratch = Scratch<T>::of_this_thread();
    const Matrix<T> sum{scratch.product.data(), tile.rows.size(), tile.columns.size(), tile.columns.size()};
    std::fill_n(sum.data, tile.size(), T{0});
    Parts(slices[slice], kTileSide).each([&](Range pixels) {
      add_product(dy.read({pixels, tile.rows.from(group * filters)}, scratch.left.data()),
                  x.read({pixels, tile.columns}, scratch.right.data()), Transposed::Left, sum);
    });
    const int64_t corner = slice * size + tile.rows.begin * width + tile.columns.begin;
    for (int64_t i = 0; i < sum.rows; ++i)
      partials.write(corner + i * width, 1, sum.columns, &sum.data[i * sum.stride]);
  });
  if (!split) return;

  const Parts parts(size, kTileSide * 16);
  parallel_for(parts.count(), [&](int64_t task) {
    const Range part = parts[task];
    std::vector<double> totals(part.size());
    for (int64_t slice = 0; slice < slices.count(); ++slice) {
      for (int64_t i = 0; i < part.size(); ++i) totals[i] += storage[slice * size + part.begin + i];
    }
    result.write(part.begin, 1, part.size(), totals.data());
  });
}

template void run_weight_gradient<float>(const WeightGradient&, const Buffers&);
template void run_weight_gradient<double>(const WeightGradient&, const Buffers&);

}  // namespace spotweld::cpu
