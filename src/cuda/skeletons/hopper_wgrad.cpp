#include <cmath>

#include "base/check.hpp"
#include "cuda/skeletons/hopper.hpp"
#include "plan/summary.hpp"

namespace spotweld::cuda {
namespace {

struct WgradTile {
  int warpgroups_down = 0;
  int warpgroups_across = 0;
  int boxes = 0;
  bool halo = false;
  int64_t width = 0;  ///< Of the grid of pixels.
  int64_t row_tiles = 0;
  int64_t column_tiles = 0;
  int64_t steps = 0;
  int64_t splits = 0;
  double cycles = 0;

  [[nodiscard]] int warpgroups() const { return warpgroups_down * warpgroups_across; }
  [[nodiscard]] int stage_bytes() const {
    return warpgroups_down * kBoxBytes + warpgroups_across * (halo ? (kBox + kHalo) * 128 : boxes * kBoxBytes);
  }
};

/// Covers the filter with the tile, and splits the pixels as often as pays: each split writes a whole fp32 filter.
WgradTile cover(WgradTile tile, const Context& context, const WeightGradient& gradient, int64_t bytes) {
  const Hardware& hardware = context.hardware;
  const Shape& dy = gradient.dy.shape;
  const int64_t boxes = taps(gradient.window) * ceil_div(channels(gradient.x.shape), kBox);
  tile.row_tiles = ceil_div(dy[3], int64_t{tile.warpgroups_down} * kBox);
  tile.column_tiles = ceil_div(boxes, int64_t{tile.warpgroups_across} * tile.boxes);
  tile.steps = ceil_div(dy[0] * dy[1] * tile.width, kBox);

  const int64_t tiles = tile.row_tiles * tile.column_tiles;
  const double outputs = static_cast<double>(tile.warpgroups()) * tile.boxes * kBox * kBox;
  // The constants are fitted to an H100's times, like those of the convolution.
  const double multiply =
      outputs * kBox / hardware.macs_per_cycle * (0.666 + 0.932 / tile.boxes) * (tile.warpgroups() == 1 ? 1.034 : 1);
  const int x_loads = tile.warpgroups_across * (tile.halo ? 1 : tile.boxes);
  const double issue = 101 + 120 * tile.warpgroups_down + (gradient.window == Window{} ? 120 : 146) * x_loads;
  const double compute = overlapped({multiply, tile.stage_bytes() / 103.0, issue});
  const double memory = static_cast<double>(bytes) / (hardware.bytes_per_cycle * hardware.multiprocessors);

  tile.cycles = INFINITY;
  for (int64_t splits = 1;
       splits <= std::min({tile.steps, context.max_parts, ceil_div(int64_t{2} * hardware.multiprocessors, tiles)});
       ++splits) {
    const auto waves = static_cast<double>(ceil_div(tiles * splits, hardware.multiprocessors));
    const double block = static_cast<double>(ceil_div(tile.steps, splits)) * compute + 0.363 * outputs + 449;
    const double parts = 4.0 * static_cast<double>(splits * dy[3] * boxes * kBox) /
                         (hardware.bytes_per_cycle * hardware.multiprocessors);
    const double cycles = overlapped({waves * block, memory}) + 0.8 * parts;
    if (cycles >= tile.cycles) continue;
    tile.cycles = cycles;
    tile.splits = splits;
  }
  return tile;
}

std::vector<WgradTile> candidates(const Context& context, const WeightGradient& gradient, const StaticWindow& window,
                                  int64_t bytes) {
  const Shape& dy = gradient.dy.shape;
  const auto padded = halo_width(gradient.x, window, dy[1], dy[2]);
  const int64_t all_boxes = taps(gradient.window) * ceil_div(channels(gradient.x.shape), kBox);
  std::vector<WgradTile> tiles;
  for (const auto& [down, across] : {std::pair(2, 1), {1, 2}, {1, 3}, {3, 1}, {1, 1}}) {
    // Three warpgroups have registers for three boxes each.
    for (int boxes = down * across == 3 ? 3 : 4; boxes > 0; --boxes) {
      if (down > ceil_div(dy[3], kBox) || int64_t{across} * boxes > all_boxes) continue;
      tiles.push_back(cover({down, across, boxes, false, dy[2]}, context, gradient, bytes));
      if (padded && boxes == window.w.size)
        tiles.push_back(cover({down, across, boxes, true, *padded}, context, gradient, bytes));
    }
  }
  return tiles;
}

}  // namespace

bool is_hopper_wgrad(const Context& context, const Kernel& kernel) {
  const auto* gradient = std::get_if<WeightGradient>(&kernel.core);
  return gradient != nullptr && gradient->groups == 1 && suits_hopper(context, gradient->x) &&
         suits_hopper(context, gradient->dy) &&
         fits_im2col(gradient->x, static_window({gradient->window}), gradient->dy.shape[1], gradient->dy.shape[2]);
}

Launch launch_hopper_wgrad(Context& context, const Kernel& kernel) {
  const auto& gradient = std::get<WeightGradient>(kernel.core);
  const auto& [x, dy, _, groups, result] = gradient;
  const StaticWindow window = static_window({gradient.window});
  Launch launch;
  const WgradTile tile =
      choose_tile(candidates(context, gradient, window, summarize(context.plan, {{kernel}}).bytes), context, launch);
  constexpr int kBarrierBytes = 1024;
  const int stages = std::min(12, (context.hardware.shared_bytes - kBarrierBytes) / tile.stage_bytes());
  context.set_parts(result, tile.splits, Route::kSplitSum);

  launch.shape = {to_index(tile.row_tiles * tile.column_tiles * tile.splits), 128 * tile.warpgroups() + 32,
                  stages * tile.stage_bytes() + kBarrierBytes};
  Arguments& arguments = launch.arguments;
  const KernelPlan& plan = context.plan;
  if (window.is_matrix) {
    add_matrix_map(arguments, plan, x.access, x.shape, kBox);
  } else {
    add_im2col_map(arguments, plan, x, window, dy.shape[1], tile.width, kBox + (tile.halo ? kHalo : 0));
  }
  if (tile.halo) {
    add_im2col_map(arguments, plan, dy, static_window({}), dy.shape[1], tile.width, kBox);
  } else {
    add_matrix_map(arguments, plan, dy.access, dy.shape, kBox);
  }
  arguments.add_pointer(result);
  check_fits_index(tile.steps * kBox);
  arguments.add(WgradTiling{make_grid(dy.shape[1], tile.width), make_divisor(tile.column_tiles),
                            make_divisor(tile.row_tiles), make_divisor(ceil_div(x.shape[3], kBox)),
                            to_index(dy.shape[3]), to_index(x.shape[3]), to_index(tile.steps), to_index(tile.splits),
                            context.reversed ? 1 : 0});
  arguments.align(alignof(TensorMap));

  const std::string definitions = fmt::format(
      "using Kernel = HopperWgrad<{}, WgradTile{{{}, {}, {}, {}, {}}}, {}>;\n"
      "using Arguments = Kernel::Arguments;\n"
      "static_assert(sizeof(Arguments) == {} && sizeof(Kernel::Shared) <= {});\n",
      type_name(plan.dtype(x)), tile.warpgroups_down, tile.warpgroups_across, tile.boxes, tile.halo, stages,
      to_source(window), arguments.size(), launch.shape.shared_bytes);
  const std::string name = fmt::format("wgrad_{}x{}x{}{}", tile.warpgroups_down * kBox, tile.warpgroups_across,
                                       tile.boxes * kBox, tile.halo ? "_halo" : "");
  launch.source = make_source(name, "hopper_wgrad.cuh", definitions, fmt::format("{}, 1", launch.shape.threads),
                              "Kernel(args).run()");
  return launch;
}

}  // namespace spotweld::cuda
