#include <cmath>

#include "base/check.hpp"
#include "cuda/skeletons/costs.hpp"
#include "cuda/skeletons/mma.hpp"
#include "plan/summary.hpp"

namespace spotweld::cuda {
namespace {

/// A tile, and how blocks of it cover the filter and the pixels.
struct MmaWgradCover : MmaCover {
  int64_t group_tiles = 0;
  int64_t column_tiles = 0;
  int64_t steps = 0;
  int64_t splits = 0;
};

int64_t columns_of(const WeightGradient& gradient) {
  return taps(gradient.window) * channels(gradient.x.shape) / gradient.groups;
}

/// Covers the filter with the tile, and splits the pixels as often as pays: each split writes a whole fp32 filter.
Candidate cover_filter(MmaWgradCover tile, const Context& context, const WeightGradient& gradient, int64_t bytes) {
  const Hardware& hardware = context.hardware;
  const int64_t filters = channels(gradient.dy.shape);
  tile.group_tiles = ceil_div(filters / gradient.groups, tile.channels);
  tile.column_tiles = ceil_div(columns_of(gradient), tile.columns);
  tile.steps = ceil_div(rows(gradient.dy.shape) * size_of(context.plan.dtype(gradient.dy)), tile.depth_bytes);

  const int64_t tiles = gradient.groups * tile.group_tiles * tile.column_tiles;
  const int64_t places = int64_t{hardware.multiprocessors} * tile.resident_blocks;
  const double bandwidth = hardware.bytes_per_cycle * hardware.multiprocessors;
  const double part = 4.0 * static_cast<double>(filters * columns_of(gradient)) / bandwidth;
  const double ends = 0.124 * tile.channels * tile.columns;
  const double step_cycles = tile.step_cycles(hardware);
  const double step_latency = tile.step_latency(hardware);
  double best = INFINITY;
  // Of the splits that put as many blocks on the busiest multiprocessor, only the most need a look.
  for (int64_t each = 1; each <= int64_t{4} * tile.resident_blocks; ++each) {
    const int64_t splits =
        std::clamp<int64_t>(each * hardware.multiprocessors / tiles, 1, std::min(tile.steps, context.max_parts));
    const auto own = static_cast<double>(ceil_div(tile.steps, splits));
    const auto waves = static_cast<double>(ceil_div(tiles * splits, places));
    const double busiest = own * static_cast<double>(ceil_div(tiles * splits, hardware.multiprocessors));
    const double cycles =
        overlapped({busiest * step_cycles, waves * own * step_latency, static_cast<double>(bytes) / bandwidth}) +
        waves * ends + 1.14 * part * static_cast<double>(splits);
    if (cycles >= best) continue;
    best = cycles;
    tile.splits = splits;
    tile.busiest_steps = busiest;
    tile.serial_steps = waves * own;
  }
  return {tile.name("wgrad"), best, tile};
}

std::vector<Candidate> mma_wgrad_candidates(const Context& context, const Step& step) {
  const auto& gradient = std::get<WeightGradient>(step.kernels[0].core);
  const int size = size_of(context.plan.dtype(gradient.x));
  const int64_t bytes = summarize(context.plan, step).bytes;
  const TiledGradient tiled(context, step.kernels, gradient);
  constexpr std::array kSizes{MmaSize{128, 128, 64, 2}, MmaSize{64, 256, 64, 2},  MmaSize{256, 64, 64, 2},
                              MmaSize{128, 256, 64, 1}, MmaSize{256, 128, 64, 1}, MmaSize{64, 192, 48, 2},
                              MmaSize{128, 64, 32, 3},  MmaSize{64, 128, 32, 3},  MmaSize{64, 64, 16, 3}};
  std::vector<Candidate> all;
  for (const auto [filters, columns, warp_columns, blocks] : kSizes) {
    if (filters >= 2 * round_up(channels(gradient.dy.shape) / gradient.groups, kWarpChannels) ||
        columns >= 2 * round_up(columns_of(gradient), 128) || (size == 4 && warp_columns % 32 != 0))
      continue;
    // Beside the widest sums, and beside three blocks' narrower ones, a prologue has few registers.
    if (std::max(tiled.x.registers, tiled.dy.registers) > 16 && (warp_columns == 64 || warp_columns == 32)) continue;
    for (const int depth : {128, 64}) {
      MmaWgradCover tile{{{filters, columns, warp_columns, depth}, blocks, gradient.tf32}};
      tile.add_prologue(tiled.x, columns);
      tile.add_prologue(tiled.dy, filters);
      if (depth / size >= 4 * tile.warps() && tile.deepen(context.hardware))
        all.push_back(cover_filter(tile, context, gradient, bytes));
    }
  }
  return all;
}

bool is_mma_wgrad(const Context& context, std::span<const Kernel> kernels) {
  const auto* gradient = std::get_if<WeightGradient>(&kernels[0].core);
  if (gradient == nullptr) return false;
  const TiledGradient tiled(context, kernels, *gradient);
  return tiled.is_possible() && suits_mma(context, tiled.x, gradient->groups, gradient->tf32) &&
         suits_mma(context, tiled.dy, gradient->groups, gradient->tf32) &&
         has_small_coordinates(gradient->x, gradient->window);
}

Launch launch_mma_wgrad(Context& context, const Step& step, const Candidate& candidate) {
  const KernelPlan& plan = context.plan;
  const auto& gradient = std::get<WeightGradient>(step.kernels[0].core);
  const TiledGradient tiled(context, step.kernels, gradient);
  const Operand& x = tiled.x.tiles[0];
  const Operand& dy = tiled.dy.tiles[0];
  const auto& tile = std::any_cast<const MmaWgradCover&>(candidate.tile);
  context.set_parts(gradient.result, tile.splits, Route::kSplitSum);
  check_fits_index(columns_of(gradient));

  Arguments arguments;
  add_pieces(arguments, "x", plan, x);
  add_pieces(arguments, "dy", plan, dy);
  arguments.add_pointer("float", "parts", gradient.result);
  arguments.add("input", make_lattice(plan, x));
  arguments.add("dy_pitch", pieces_of(plan, dy, row_pitch(dy.access, dy.shape).value_or(0)));
  Arguments tiling;
  tiling.add("grid", make_voxel_grid(as_volume(dy.shape)));
  tiling.add("column_tiles", make_divisor(tile.column_tiles));
  tiling.add("row_tiles", make_divisor(gradient.groups * tile.group_tiles));
  tiling.add("group_tiles", make_divisor(tile.group_tiles));
  tiling.add("pieces", make_divisor(pieces_of(plan, x, channels(x.shape) / gradient.groups)));  // Of a group.
  tiling.add("filters", to_index(channels(dy.shape) / gradient.groups));
  tiling.add("all_filters", to_index(channels(dy.shape)));
  tiling.add("pixels", to_index(rows(dy.shape)));
  tiling.add("steps", to_index(tile.steps));
  tiling.add("splits", to_index(tile.splits));
  tiling.add("reversed", context.reversed ? 1 : 0);
  arguments.add("tiling", tiling);
  const std::string definitions = tiled.add_programs(arguments);

  const std::string type = fmt::format("MmaWgrad<{}, Arguments,\n  {},\n  {}>", type_name(plan.dtype(gradient.x)),
                                       tile.source(), to_source(static_window({gradient.window})));
  return make_launch(tile.shape(gradient.groups * tile.group_tiles * tile.column_tiles * tile.splits),
                     std::move(arguments),
                     {.name = candidate.name,
                      .header = "mma_wgrad.cuh",
                      .definitions = definitions,
                      .type = type,
                      .blocks_per_multiprocessor = tile.resident_blocks});
}

double mma_wgrad_time(const KernelPlan& plan, const Step& step, const Launch& launch, const Hardware& hardware) {
  return std::any_cast<const MmaWgradCover&>(launch.chosen.tile).microseconds(plan, step, hardware);
}

}  // namespace

constexpr Skeleton kMmaWgrad{.name = "mma_wgrad",
                             .takes_prologues = true,
                             .multiplies = mma_takes,
                             .accepts = is_mma_wgrad,
                             .candidates = mma_wgrad_candidates,
                             .launch = launch_mma_wgrad,
                             .microseconds = mma_wgrad_time};

}  // namespace spotweld::cuda
