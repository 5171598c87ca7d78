// The host's side of kernels/grouped_conv.cuh and grouped_wgrad.cuh.
#include <cmath>
#include <numeric>

#include "base/check.hpp"
#include "cuda/kernels/boxes.cuh"
#include "cuda/skeletons/costs.hpp"
#include "cuda/skeletons/strip.hpp"
#include "cuda/skeletons/traffic.hpp"

namespace spotweld::cuda {
namespace {

struct GroupedProblem : GroupedCore {
  GroupedProblem(const Context& context, const Kernel& kernel)
      : GroupedCore(kernel), context(context), kernel(kernel) {}

  const Context& context;
  const Kernel& kernel;
};

struct GroupedCover : GroupedTile {
  BoxGrid grid{};
  int shared_bytes = 0;
  int blocks_per_multiprocessor = 1;
};

/// What a block needs for one box.
struct BoxWork {
  int64_t shared_pieces = 0;
  int64_t registers = 0;
  double wavefronts = 0;  ///< Of shared memory, which serves 128 bytes a cycle.
  double products = 0;
  double instructions = 0;  ///< Of whole warps.
  double copied_bytes = 0;

  void copy(const InputBox& box) {
    const double pieces = 1.0 * box.pixels() * box.pieces;
    wavefronts += pieces / 6;
    instructions += pieces / 2;
    copied_bytes += 16 * pieces;
  }
};

BoxWork conv_work(const GroupedProblem& problem, const GroupedTile& tile) {
  const GroupedConvLayout layout(problem.window, problem.group, tile);
  const int phases = problem.window.phases();
  const int strips = layout.strips(tile);
  const Effort epilogue = strip_effort(problem.context, problem.kernel, kVectorWidth, strips, layout.strip);
  const int sums = layout.bands * tile.slabs;
  const auto items = static_cast<double>(round_up(int64_t{tile.groups} / layout.bundle * tile.team(), tile.warps));
  const double pairs = (problem.window.taps() * layout.depth + phases) / 2.0;
  const int reduced = kVectorWidth * layout.strip * length(problem.kernel.reductions);
  BoxWork work{
      .shared_pieces = std::max(layout.size, 32 * tile.warps * 6),
      .registers = 44 + std::max(4 * sums + 10 * tile.slabs, reduced / 2 + 16) + 3 * strips + epilogue.registers,
      .wavefronts = items * (pairs * (4 * tile.slabs + 2 * layout.bands) + 4 * phases * sums) +
                    phases * tile.pixels() * layout.across / 3.0,
      .products = items * pairs * sums};
  const double finishing = std::ceil(tile.pixels() * layout.across / (32.0 * layout.strip * strips));
  work.instructions = work.products + items * (pairs * (tile.slabs + 2 * layout.bands) + phases * (30 + 6 * sums)) +
                      phases * (tile.warps * (40.0 + 20 * strips) + finishing * epilogue.instructions);
  work.copy(layout.x);
  return work;
}

BoxWork wgrad_work(const GroupedProblem& problem, const GroupedTile& tile) {
  const GroupedWgradLayout layout(problem.window, problem.group, tile);
  const int pairs = (problem.window.taps() + 1) / 2;
  const double steps = 1.0 * tile.warps * tile.all_slabs();
  BoxWork work{.shared_pieces = layout.size,
               .registers = 48 + (4 * pairs + 2) * layout.bands,
               .wavefronts = steps * (4 * pairs + 2 * layout.bands),
               .products = steps * pairs * layout.bands,
               .instructions = steps * (25 + pairs + (pairs + 1) * layout.bands)};
  work.copy(layout.x);
  work.copy(layout.dy);
  return work;
}

/// Nothing if no block fits a multiprocessor.
std::optional<Candidate> cover_groups(GroupedCover tile, const GroupedProblem& problem, int64_t bytes) {
  const Hardware& hardware = problem.context.hardware;
  const BoxWork work = problem.gradient != nullptr ? wgrad_work(problem, tile) : conv_work(problem, tile);
  // Each quarter of a multiprocessor has its own registers, and each block 1 KB of the system's.
  const int64_t warps = 4 * (512 / round_up(work.registers, 8));
  const int64_t fitting =
      std::min(warps / tile.warps, (hardware.shared_bytes + 1024) / (16 * work.shared_pieces + 1024));
  if (fitting == 0 || work.registers > 255) return {};
  tile.shared_bytes = to_index(16 * work.shared_pieces);

  const Extent output = make_extent(problem.output);
  const int64_t down = ceil_div(ceil_div(output.height, problem.window.h.divisor), tile.box.height);
  const int64_t across = ceil_div(ceil_div(output.width, problem.window.w.divisor), tile.box.width);
  const int64_t count = ceil_div(output.images, tile.box.images) * down * across;
  const int64_t column_blocks = ceil_div(problem.groups, tile.groups);
  const double filter = 1.0 * tile.groups * problem.group.inputs * problem.group.outputs * problem.window.taps();
  const double busy = overlapped({work.wavefronts, 1.6 * work.products, work.instructions / 3, work.copied_bytes / 30});
  // DRAM prefers long runs.
  const double memory = static_cast<double>(bytes) / (hardware.bytes_per_cycle * hardware.multiprocessors) *
                        (column_blocks > 1 ? 1 + 12.0 / (tile.groups * problem.group.inputs) : 1);

  double best = INFINITY;
  for (int64_t resident = 1; resident <= std::min<int64_t>(fitting, 4); ++resident) {
    const int64_t most = std::min(
        count, problem.gradient != nullptr || !problem.kernel.reductions.empty() ? problem.context.max_parts : count);
    const int64_t row_blocks = std::clamp<int64_t>(resident * hardware.multiprocessors / column_blocks, 1, most);
    const auto blocks = static_cast<double>(ceil_div(row_blocks * column_blocks, hardware.multiprocessors));
    // A block's barriers leave gaps, which only other blocks fill.
    const double alone = busy * (1 + 3.0 / tile.warps) + 500 * problem.window.phases();
    const double box = overlapped(
        {blocks * busy, std::ceil(blocks / static_cast<double>(resident)) * alone, 1500.0 / (tile.stages - 1)});
    const double cycles = overlapped({static_cast<double>(ceil_div(count, row_blocks)) * box, memory}) +
                          blocks * filter * (problem.gradient != nullptr ? 0.35 : 0.08);
    if (cycles >= best) continue;
    best = cycles;
    tile.blocks_per_multiprocessor = to_index(resident);
    tile.grid = {.boxes = make_grid(down, across),
                 .column_blocks = make_divisor(column_blocks),
                 .output = output,
                 .count = to_index(count),
                 .row_blocks = to_index(row_blocks),
                 .groups = to_index(problem.groups)};
  }
  const char* kind = problem.gradient != nullptr ? "wgrad" : problem.window.transposed ? "dgrad" : "conv";
  return Candidate{fmt::format("grouped_{}_{}x{}x{}x{}_{}x{}", kind, tile.box.images, tile.box.height, tile.box.width,
                               tile.groups, tile.warps, problem.gradient != nullptr ? tile.stages : tile.slabs),
                   best, tile};
}

/// The boxes that waste the fewest pixels: one of each size.
std::vector<Extent> boxes_for(const GroupedProblem& problem) {
  const Extent output = make_extent(problem.output);
  const int64_t height = ceil_div(output.height, problem.window.h.divisor);
  const int64_t width = ceil_div(output.width, problem.window.w.divisor);
  const auto loaded = [&](const Extent& box) {
    const auto boxes = ceil_div(output.images, box.images) * ceil_div(height, box.height) * ceil_div(width, box.width);
    const int inputs = InputBox(problem.window.h, problem.window.w, box, 8).pixels();
    return static_cast<double>(boxes) *
           (inputs + 4.0 * static_cast<double>(round_up(box.images * box.height * box.width, 16)));
  };
  const std::array<std::vector<Extent>, 3> sizes{{
      {{1, 7, 7}, {1, 8, 8}, {1, 4, 14}, {1, 4, 16}, {4, 4, 4}, {1, 1, 64}},
      {{2, 7, 7}, {1, 7, 14}, {1, 8, 14}, {1, 8, 16}, {2, 8, 8}, {1, 6, 20}, {1, 1, 128}},
      {{4, 7, 7}, {1, 14, 14}, {1, 8, 28}, {1, 16, 16}},
  }};
  std::vector<Extent> boxes;
  boxes.reserve(sizes.size());
  for (const auto& size : sizes) boxes.push_back(std::ranges::min(size, {}, loaded));
  return boxes;
}

/// Stops at the first if `any` will do.
std::vector<Candidate> grouped_candidates(const GroupedProblem& problem, int64_t bytes, bool any = false) {
  const auto [inputs, outputs] = problem.group;
  const int fewest = std::lcm(8 / std::gcd(inputs, 8), 8 / std::gcd(outputs, 8));
  std::vector<Candidate> candidates;
  const auto add = [&](const GroupedTile& tile) {
    if (auto candidate = cover_groups({tile}, problem, bytes)) candidates.push_back(*std::move(candidate));
  };
  for (const Extent& box : boxes_for(problem)) {
    for (int groups = fewest; groups <= problem.groups && (!any || candidates.empty()); groups += fewest) {
      const int width = groups * std::max(inputs, outputs);
      if (width > (groups == fewest ? 128 : 96)) break;
      if (groups > fewest && groups < problem.groups && (width % 16 != 0 || width < 32) && width != 72) continue;
      if (problem.gradient != nullptr) {
        for (const int stages : {2, 4})
          add({.box = box, .groups = groups, .warps = groups * inputs / 8, .stages = stages});
        continue;
      }
      for (const int slabs : {2, 4}) {
        GroupedTile tile{.box = box, .groups = groups, .slabs = slabs, .stages = 2};
        const int64_t bundles = groups / (8 % inputs == 0 ? 8 / inputs : 1);
        tile.warps = tile.team() * to_index(ceil_div(bundles, ceil_div(bundles, std::max(1, 8 / tile.team()))));
        if (tile.warps < 2) continue;
        add(tile);
      }
    }
  }
  return candidates;
}

bool is_grouped(const Context& context, std::span<const Kernel> kernels) {
  const Kernel& kernel = kernels[0];
  if (context.hardware.portable || term_of(kernel).groups == 1 || kernel.real != DType::Float32) return false;
  const GroupedProblem problem(context, kernel);
  const auto suits = [&](const Operand& operand) {
    return is_half(context.plan.dtype(operand)) && channels(operand.shape) % 8 == 0 &&
           std::ranges::max(operand.access.strides) <= std::numeric_limits<int>::max();
  };
  const auto is_modest = [](const Taps& taps) {
    return taps.size <= 32 && std::max(taps.stride, taps.divisor) <= 4 && std::abs(taps.dilation) <= 128;
  };
  const StaticWindow& window = problem.window;
  // Each pair of pieces is unrolled.
  constexpr int kMostPieces = 200;
  return suits(problem.x) && (problem.gradient == nullptr || suits(problem.gradient->dy)) &&
         channels(problem.output) % 8 == 0 && window.rank < 3 && is_modest(window.h) && is_modest(window.w) &&
         sources(kernel).size() < 64 && int64_t{window.taps()} * ceil_div(problem.group.inputs, 8) <= kMostPieces &&
         problem.group.outputs <= 128 && !grouped_candidates(problem, 0, true).empty();
}

Arguments image_arguments(const KernelPlan& plan, const Operand& image) {
  const DType dtype = plan.dtype(image);
  const Volume strides = as_volume(image.access.strides, 0);
  Arguments fields;
  fields.add_pointer(fmt::format("const {}", type_name(dtype)), "data", image.access.buffer,
                     image.access.offset * size_of(dtype));
  fields.add("extent", make_extent(image.shape));
  for (const int64_t stride : {strides.n, strides.h, strides.w}) fields.add("strides[]", static_cast<int>(stride));
  return fields;
}

Launch launch_grouped(Context& context, const Step& step, const Candidate& candidate) {
  const KernelPlan& plan = context.plan;
  const GroupedProblem problem(context, step.kernels[0]);
  auto tile = std::any_cast<GroupedCover>(candidate.tile);
  tile.grid.reversed = context.reversed ? 1 : 0;
  Arguments arguments;
  arguments.add("grid", tile.grid);
  arguments.add("x", image_arguments(plan, problem.x));
  Instance instance{.name = candidate.name,
                    .header = problem.gradient != nullptr ? "grouped_wgrad.cuh" : "grouped_conv.cuh",
                    .blocks_per_multiprocessor = tile.blocks_per_multiprocessor};
  if (problem.gradient != nullptr) {
    context.set_parts(problem.gradient->result, tile.grid.row_blocks, Route::kSplitSum);
    arguments.add("dy", image_arguments(plan, problem.gradient->dy));
    arguments.add_pointer("float", "parts", problem.gradient->result);
  } else {
    instance.definitions = add_epilogue(arguments, context, problem.kernel, kVectorWidth, tile.grid.row_blocks);
  }
  instance.type = fmt::format(
      "Grouped{}<{}, Arguments, {},\n  Group{{.inputs = {}, .outputs = {}}},\n  GroupedTile{{.box = {{{}, {}, {}}}, "
      ".groups = {}, .warps = {}, .slabs = {}, .stages = {}}}>",
      problem.gradient != nullptr ? "Wgrad" : "Conv", type_name(plan.dtype(problem.x)), to_source(problem.window),
      problem.group.inputs, problem.group.outputs, tile.box.images, tile.box.height, tile.box.width, tile.groups,
      tile.warps, tile.slabs, tile.stages);
  const int64_t blocks = int64_t{tile.grid.row_blocks} * tile.grid.column_blocks.value;
  return make_launch({to_index(blocks), 32 * tile.warps, tile.shared_bytes}, std::move(arguments), instance);
}

}  // namespace

constexpr Skeleton kGrouped{
    .name = "grouped",
    .accepts = is_grouped,
    .packs_masks = [](const Context&, const Kernel&) { return true; },
    .candidates =
        [](const Context& context, const Step& step) {
          return grouped_candidates({context, step.kernels[0]}, summarize(context.plan, step).bytes);
        },
    .launch = launch_grouped,
    .microseconds = strip_kernel_time};

}  // namespace spotweld::cuda
