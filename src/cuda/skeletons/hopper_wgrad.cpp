#include <cmath>

#include "base/check.hpp"
#include "cuda/skeletons/hopper.hpp"
#include "cuda/skeletons/packing.hpp"
#include "cuda/skeletons/prologue.hpp"
#include "cuda/skeletons/traffic.hpp"
#include "plan/summary.hpp"

namespace spotweld::cuda {
namespace {

constexpr int kWgradBarrierBytes = 1024;

/// A tile, and how blocks of it cover the filter and the pixels.
struct WgradCover : WgradTile {
  Volume grid{};  ///< Of `dy`, with a halo's gaps.
  int64_t row_tiles = 0;
  int64_t column_tiles = 0;
  int64_t steps = 0;
  int64_t splits = 0;

  [[nodiscard]] int warpgroups() const { return warpgroups_down * warpgroups_across; }
  [[nodiscard]] int stage_bytes() const {
    return dy_tiles * warpgroups_down * kBoxBytes +
           x_tiles * warpgroups_across * (halo ? (kBox + kHalo) * 128 : boxes * kBoxBytes);
  }
};

/// Covers the filter with the tile, and splits the pixels as often as pays: each split writes a whole fp32 filter.
Candidate cover(WgradCover tile, const TiledGradient& problem, int64_t bytes) {
  const auto& [context, gradient, x, dy] = problem;
  const Hardware& hardware = context.hardware;
  const int64_t boxes = taps(gradient.window) * ceil_div(channels(gradient.x.shape), kBox);
  tile.row_tiles = ceil_div(tile.grid.c, int64_t{tile.warpgroups_down} * kBox);
  const int64_t row = tile.halo ? gradient.window.back().size : boxes;  // Whose boxes a warpgroup may combine.
  tile.column_tiles = ceil_div(boxes / row * ceil_div(row, tile.boxes), tile.warpgroups_across);
  tile.steps = ceil_div(pixel_count(tile.grid), kBox);

  const int64_t tiles = tile.row_tiles * tile.column_tiles;
  const double outputs = static_cast<double>(tile.warpgroups()) * tile.boxes * kBox * kBox;
  // The constants are fitted to an H100's times, like those of the convolution.
  const double multiply =
      outputs * kBox / hardware.macs_per_cycle * (0.666 + 0.932 / tile.boxes) * (tile.warpgroups() == 1 ? 1.034 : 1);
  const int x_loads = tile.warpgroups_across * (tile.halo ? 1 : tile.boxes);
  const double issue =
      101 + 120 * tile.dy_tiles * tile.warpgroups_down + (gradient.window.empty() ? 120 : 146) * tile.x_tiles * x_loads;
  const double prologues = x.cycles(128 * tile.warpgroups(), x_loads * kBox * kBox) +
                           dy.cycles(128 * tile.warpgroups(), tile.warpgroups_down * kBox * kBox);
  const double compute = overlapped({multiply + 0.8 * prologues, tile.stage_bytes() / 103.0, issue});
  const double memory = static_cast<double>(bytes) / (hardware.bytes_per_cycle * hardware.multiprocessors);

  double best = INFINITY;
  for (int64_t splits = 1; splits <= std::min({tile.steps, context.max_parts / tile.packing.y,
                                               ceil_div(int64_t{2} * hardware.multiprocessors, tiles)});
       ++splits) {
    const auto waves = static_cast<double>(ceil_div(tiles * splits, hardware.multiprocessors));
    const double block = static_cast<double>(ceil_div(tile.steps, splits)) * compute + 0.363 * outputs + 449;
    const double parts = 4.0 * static_cast<double>(splits * tile.grid.c * boxes * kBox) /
                         (hardware.bytes_per_cycle * hardware.multiprocessors);
    const double cycles = overlapped({waves * block, memory}) + 0.8 * parts;
    if (cycles >= best) continue;
    best = cycles;
    tile.splits = splits;
  }
  constexpr int kMaxStages = 12;
  tile.stages = std::min(kMaxStages, (hardware.shared_bytes - kWgradBarrierBytes) / tile.stage_bytes());
  return {fmt::format("wgrad_{}x{}x{}{}{}{}", tile.warpgroups_down * kBox, tile.warpgroups_across, tile.boxes * kBox,
                      suffix(tile.packing), tile.halo ? "_halo" : "", problem.has_prologue() ? "_prologue" : ""),
          best * (fills_boxes(gradient.x) ? 1 : 1.35), tile};
}

/// The step's weight gradient, on wide pixels.
std::optional<WeightGradient> gradient_of(const Step& step, const Packing& packing) {
  const auto& gradient = std::get<WeightGradient>(step.kernels[0].core);
  if (!packing.is_used()) return gradient;
  const auto x = widened(gradient.x, packing.x);
  const auto dy = widened(gradient.dy, packing.y);
  if (!x || !dy || !row_pitch(dy->access, dy->shape)) return {};
  const Window window = widened(gradient.window, packing);
  if (!fits_im2col(*x, static_window({window}), as_volume(dy->shape))) return {};
  return WeightGradient{*x, *dy, window, 1, gradient.result};
}

void add_candidates(std::vector<Candidate>& tiles, const TiledGradient& problem, const Packing& packing,
                    int64_t bytes) {
  const WeightGradient& gradient = problem.gradient;
  constexpr int kMostBoxes = 4;
  const StaticWindow window = static_window({gradient.window});
  const Volume dy = as_volume(gradient.dy.shape);
  const int64_t all_boxes = taps(gradient.window) * ceil_div(channels(gradient.x.shape), kBox);
  for (const auto& [down, across] : {std::pair(2, 1), {1, 2}, {1, 3}, {3, 1}, {1, 1}}) {
    // Three warpgroups have registers for three boxes each.
    for (int boxes = down * across == 3 ? 3 : kMostBoxes; boxes > 0; --boxes) {
      if (down > ceil_div(dy.c, kBox) || int64_t{across} * boxes > all_boxes) continue;
      WgradTile tile{.warpgroups_down = down,
                     .warpgroups_across = across,
                     .boxes = boxes,
                     .packing = packing,
                     .x_tiles = length(problem.x.tiles),
                     .dy_tiles = length(problem.dy.tiles)};
      if (problem.has_prologue()) {
        const int registers = 32 * boxes + problem.x.registers + problem.dy.registers;
        const bool has_stages = 3 * WgradCover{tile}.stage_bytes() < problem.context.hardware.shared_bytes;
        if (registers <= (down * across == 3 ? 80 : 112) && has_stages)
          tiles.push_back(cover({tile, dy}, problem, bytes));
        continue;
      }
      tiles.push_back(cover({tile, dy}, problem, bytes));
      tile.halo = (boxes == window.w.size || window.w.size > kMostBoxes) && halo_of(window, boxes) == kHalo;
      if (const auto padded = tile.halo ? with_halo(gradient.x, window, dy, boxes) : std::nullopt)
        tiles.push_back(cover({tile, *padded}, problem, bytes));
    }
  }
}

std::vector<Candidate> wgrad_candidates(const Context& context, const Step& step) {
  const auto& narrow = std::get<WeightGradient>(step.kernels[0].core);
  const int64_t bytes = summarize(context.plan, step).bytes;
  std::vector<Candidate> tiles;
  add_candidates(tiles, {context, step.kernels, narrow}, {}, bytes);
  if (step.kernels.size() > 1) return tiles;
  for (const Packing& packing : packings(narrow.x.shape, narrow.dy.shape, narrow.window)) {
    if (const auto wide = packing.y > context.max_parts ? std::nullopt : gradient_of(step, packing))
      add_candidates(tiles, {context, step.kernels, *wide}, packing, bytes);
  }
  return tiles;
}

bool is_hopper_wgrad(const Context& context, std::span<const Kernel> kernels) {
  const auto* gradient = std::get_if<WeightGradient>(&kernels[0].core);
  if (gradient == nullptr) return false;
  return gradient->groups == 1 && suits_hopper(context, gradient->x) && suits_hopper(context, gradient->dy) &&
         TiledGradient(context, kernels, *gradient).is_possible() &&
         fits_im2col(gradient->x, static_window({gradient->window}), as_volume(gradient->dy.shape));
}

/// Its rows are evenly spaced, so any axes can merge.
Operand planes_of(Operand dy) {
  const Shape planes = as_planes(dy.shape);
  dy.access.strides = reshape_strides(dy.shape, dy.access.strides, planes).value_or(Strides{});
  return {planes, dy.access};
}

Launch launch_hopper_wgrad(Context& context, const Step& step, const Candidate& candidate) {
  const KernelPlan& plan = context.plan;
  const auto tile = std::any_cast<WgradCover>(candidate.tile);
  const WeightGradient gradient = gradient_of(step, tile.packing).value_or(WeightGradient{});
  const auto& [x, dy, slide, groups, result, tf32] = gradient;
  const TiledGradient problem(context, step.kernels, gradient);
  const StaticWindow window = static_window({slide});
  context.set_parts(result, tile.splits * tile.packing.y, Route::kSplitSum);
  check_fits_index(tile.steps * kBox);

  Arguments arguments;
  const int pixels = kBox + (tile.halo ? kHalo : 0);
  for (const Operand& own : problem.x.tiles) {
    arguments.add("x[]", window.is_matrix ? matrix_map(plan, own.access, own.shape, kBox)
                                          : im2col_map(plan, own, window, tile.grid, pixels));
  }
  for (const Operand& own : problem.dy.tiles) {
    arguments.add("dy[]", tile.halo ? im2col_map(plan, planes_of(own), static_window({}), tile.grid, kBox)
                                    : matrix_map(plan, own.access, own.shape, kBox));
  }
  const std::string definitions = problem.add_programs(arguments);
  arguments.add_pointer("float", "parts", result);
  Arguments tiling;
  tiling.add("grid", make_grid(tile.grid.h, tile.grid.w));
  if (window.rank == 3) tiling.add("depths", make_depths(tile.grid.d, tile.grid.d));
  tiling.add("column_tiles", make_divisor(tile.column_tiles));
  tiling.add("row_tiles", make_divisor(tile.row_tiles));
  tiling.add("chunks", make_divisor(ceil_div(channels(x.shape), kBox)));
  tiling.add("filters", to_index(channels(dy.shape)));
  tiling.add("channels", to_index(channels(x.shape)));
  tiling.add("steps", to_index(tile.steps));
  tiling.add("splits", to_index(tile.splits));
  tiling.add("reversed", context.reversed ? 1 : 0);
  arguments.add("tiling", tiling);

  const LaunchShape shape{to_index(tile.row_tiles * tile.column_tiles * tile.splits), 128 * tile.warpgroups() + 32,
                          tile.stages * tile.stage_bytes() + kWgradBarrierBytes};
  const std::string type = fmt::format(
      "HopperWgrad<{}, Arguments, WgradTile{{.warpgroups_down = {}, .warpgroups_across = {}, .boxes = {}, .halo = {}, "
      ".stages = {}, .packing = {}, .x_tiles = {}, .dy_tiles = {}}}, {}>",
      type_name(plan.dtype(x)), tile.warpgroups_down, tile.warpgroups_across, tile.boxes, tile.halo, tile.stages,
      to_source(tile.packing), tile.x_tiles, tile.dy_tiles, to_source(window));
  return make_launch(shape, std::move(arguments), {candidate.name, "hopper_wgrad.cuh", definitions, type});
}

double hopper_wgrad_time(const KernelPlan&, const Step&, const Launch& launch, const Hardware& hardware) {
  return 1.5 + launch.chosen.cycles / hardware.cycles_per_microsecond;
}

}  // namespace

constexpr Skeleton kHopperWgrad{.name = "hopper_wgrad",
                                .takes_prologues = true,
                                .multiplies = wgmma_takes,
                                .accepts = is_hopper_wgrad,
                                .candidates = wgrad_candidates,
                                .launch = launch_hopper_wgrad,
                                .microseconds = hopper_wgrad_time};

}  // namespace spotweld::cuda
