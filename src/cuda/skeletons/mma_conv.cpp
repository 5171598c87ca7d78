#include "base/check.hpp"
#include "cuda/skeletons/costs.hpp"
#include "cuda/skeletons/mma.hpp"
#include "cuda/skeletons/traffic.hpp"

namespace spotweld::cuda {
namespace {

/// A tile, and how blocks of it cover the output.
struct MmaConvCover : MmaCover {
  MmaEpilogue epilogue{};
  Volume grid{};  ///< In the order of computing: one phase.
  int64_t group_tiles = 0;
  int64_t row_tiles = 0;
  int64_t row_blocks = 0;
  int64_t tap_parts = 1;   ///< The blocks that share a tile's taps,
  int64_t step_parts = 1;  ///< and each tap's steps.

  [[nodiscard]] int64_t splits() const { return tap_parts * step_parts; }
};

/// A kernel as the mma convolution sees it.
class MmaProblem {
 public:
  MmaProblem(const Context& context, std::span<const Kernel> kernels)
      : context_(context),
        kernels_(kernels),
        kernel_(kernels[0]),
        products_(std::get<Convolution>(kernel_.core).products),
        x_(context, kernels, products_[0].x) {
    const bool slides = std::ranges::any_of(products_, [](const Product& product) { return !product.window.empty(); });
    output_ = slides ? kernel_.shape : Shape{batches_, 1, rows(kernel_.shape) / batches_, channels(kernel_.shape)};
  }

  [[nodiscard]] int width() const { return filters_ % kVectorWidth == 0 ? kVectorWidth : 1; }

  /// Of each reduction. An image's come from each warp of the blocks that have its tiles.
  [[nodiscard]] int64_t parts(const MmaConvCover& tile) const {
    if (!reduces_images_) return tile.row_blocks;
    return std::min(tile.row_blocks, tile.row_tiles / images_) * tile.warps_across();
  }

  [[nodiscard]] bool is_possible() const {
    const auto suits = [&](const Product& product) {
      const StaticWindow window = static_window(product);
      return suits_mma(context_, product.x, groups_, product.tf32) && suits_mma(context_, product.w, 1, product.tf32) &&
             has_small_coordinates(product.x, product.window) && window.phases() < kTooManyPhases &&
             !(window.transposed && is_quantized(context_.plan.dtype(product.w)));
    };
    if (has_prologue() &&
        (!is_product_with_prologue(kernels_, x_) || is_split_ || !suits_mma(context_, x_, groups_, false)))
      return false;
    constexpr int kMaxPorts = 24;
    return kernel_.real == DType::Float32 && std::ranges::all_of(products_, suits) &&
           length(routes_.loads) + length(routes_.stores) <= kMaxPorts && epilogue_for(16, 1);
  }

  [[nodiscard]] std::vector<Candidate> candidates(int64_t bytes) const {
    constexpr std::array kSizes{MmaSize{128, 128, 64, 2}, MmaSize{64, 256, 64, 2}, MmaSize{128, 256, 64, 1},
                                MmaSize{256, 128, 64, 1}, MmaSize{128, 96, 48, 2}, MmaSize{64, 192, 48, 2},
                                MmaSize{128, 64, 32, 3},  MmaSize{64, 128, 32, 3}, MmaSize{64, 64, 16, 3}};
    std::vector<Candidate> all;
    for (auto [channels, pixels, warp_pixels, blocks] : kSizes) {
      if (channels >= 2 * round_up(filters_, kWarpChannels)) continue;
      if (blocks > 2 && !epilogue_for(warp_pixels, blocks)) blocks = 2;
      const auto epilogue = epilogue_for(warp_pixels, blocks);
      for (const int depth : {128, 64}) {
        MmaConvCover tile{{{channels, pixels, warp_pixels, depth}, blocks, products_[0].tf32},
                          epilogue.value_or(MmaEpilogue{})};
        tile.add_prologue(x_, pixels);
        if (epilogue && tile.deepen(context_.hardware)) all.push_back(best_split(tile, bytes));
      }
    }
    return all;
  }

  [[nodiscard]] Launch launch(const std::string& name, const MmaConvCover& tile) const {
    const KernelPlan& plan = context_.plan;
    std::vector<std::string> windows;
    for (const Product& product : products_) windows.push_back(to_source(static_window(product)));
    const std::string type = fmt::format(
        "MmaConv<{}, {}, Arguments,\n  {},\n  MmaEpilogue{{.width = {}, .rows = {}, .unrolled = {}, "
        ".by_image = {}, .reduces_images = {}, .split = {}}}, {},\n  {}>",
        type_name(plan.dtype(products_[0].x)), type_name(plan.dtype(products_[0].w)), tile.source(),
        tile.epilogue.width, tile.epilogue.rows, tile.epilogue.unrolled, tile.epilogue.by_image,
        tile.epilogue.reduces_images, is_split_, batches_ > 1, fmt::join(windows, ",\n  "));
    const ProgramCode program(context_, kernel_, matrix_, routes_);
    Arguments fields = arguments(tile, program);
    const std::string definitions = program.definition("Program") + x_.add_program(fields, context_);
    return make_launch(tile.shape(tile.row_blocks * tile.splits() * groups_ * tile.group_tiles), std::move(fields),
                       {.name = name,
                        .header = "mma_conv.cuh",
                        .definitions = definitions,
                        .type = type,
                        .blocks_per_multiprocessor = tile.resident_blocks});
  }

 private:
  [[nodiscard]] bool has_prologue() const { return kernels_.size() > 1; }

  /// With as many rows in flight as the registers beside the sums allow. Nothing if there are too few for any.
  [[nodiscard]] std::optional<MmaEpilogue> epilogue_for(int warp_pixels, int blocks) const {
    int kept = 0;  // Also while it multiplies.
    for (const Reduction& reduction : kernel_.reductions)
      kept += reduction.op == Op::Moments ? 3 * kVectorWidth + kVectorWidth / width() : kVectorWidth;
    const bool is_simple = products_.size() == 1 && static_window(products_[0]).phases() == 1;
    // As ptxas has them, with a margin.
    const int addresses = (is_simple ? 44 : products_[0].tf32 ? 72 : 56) + (is_split_ ? 24 : 0);
    // Chips with faster instructions than mma.sync widen its FP8 operands in registers.
    const int widened = is_fp8(context_.plan.dtype(products_[0].x)) && !context_.hardware.peaks_with_mma() ? 112 : 0;
    const int room = (blocks > 2 ? 168 : 255) - 2 * warp_pixels - addresses - widened - kept;
    // Two slices of each operand, or one beside a prologue.
    if (room < std::max(24 + warp_pixels / 2, has_prologue() ? 36 + warp_pixels / 4 + x_.registers : 0)) return {};
    int fixed = 0;
    int each = 2 + (kernel_.reductions.empty() ? 0 : width() / 2);
    for (int i = 0; i < length(routes_.loads); ++i) {
      const Route route = routes_.loads[i];
      fixed += is_column(route) ? width() : 0;
      each += route == Route::kElement ? width() + 2 : 0;
      if (route == Route::kVector) each += 2 * size_of(context_.plan.dtype(kernel_.program.loads[i])) + 1;
    }
    fixed += 2 * width() + (arithmetic_cost(kernel_.program) > 2 * kLightArithmetic ? 2 * width() : 0);
    const bool is_light = is_simple && !products_[0].tf32 && width() > 1 && each <= 6 &&
                          arithmetic_cost(kernel_.program) <= kLightArithmetic &&
                          !contains(routes_.stores, Route::kElement);
    for (const int rows : {4, 2}) {
      if (fixed + rows * each <= room)
        return MmaEpilogue{width(), rows, is_light, images_ > 1 || reduces_images_, reduces_images_};
    }
    return {};
  }

  [[nodiscard]] int64_t steps_of(const Product& product, const MmaTile& tile) const {
    return ceil_div(channels(product.x.shape) / groups_ * size_of(context_.plan.dtype(product.x)), tile.depth_bytes);
  }

  [[nodiscard]] Candidate best_split(MmaConvCover tile, int64_t bytes) const {
    Candidate best = cover(tile, bytes);
    const int64_t most = is_split_ ? std::min<int64_t>(context_.max_parts, 128) : 1;
    const Product& product = products_[0];
    for (int64_t parts = 2; parts <= most; parts += parts / 3 + 1) {
      tile.step_parts = std::min(parts, steps_of(product, tile));
      tile.tap_parts =
          static_window(product).phases() > 1 ? 1 : std::min(parts / tile.step_parts, taps(product.window));
      if (Candidate other = cover(tile, bytes); other.cycles < best.cycles) best = std::move(other);
    }
    return best;
  }

  [[nodiscard]] Candidate cover(MmaConvCover tile, int64_t bytes) const {
    const Hardware& hardware = context_.hardware;
    const StaticWindow window = static_window(products_[0]);
    const auto [n, d, h, w, c] = as_volume(output_);
    tile.grid = {n, ceil_div(d, window.d.divisor), ceil_div(h, window.h.divisor), ceil_div(w, window.w.divisor), c};
    tile.row_tiles = images_ * ceil_div(pixel_count(tile.grid) / images_, tile.columns);
    tile.group_tiles = ceil_div(filters_, tile.channels);
    const int64_t across = groups_ * tile.group_tiles * tile.splits();
    const int64_t places = int64_t{hardware.multiprocessors} * tile.resident_blocks;
    const int phases = is_split_ ? 1 : window.phases();  // Of a block's turn.
    const int64_t turns = tile.row_tiles * window.phases() / phases;
    tile.row_blocks = std::clamp<int64_t>(places / across, 1, turns);
    if (!kernel_.reductions.empty() && parts(tile) > context_.max_parts)
      tile.row_blocks = std::max<int64_t>(1, context_.max_parts / (reduces_images_ ? tile.warps_across() : 1));

    double steps = 0;  // Of a turn.
    for (const Product& product : products_) {
      const int64_t own_taps = ceil_div(taps(product.window), tile.tap_parts * window.phases() / phases);
      steps += static_cast<double>(own_taps * ceil_div(steps_of(product, tile), tile.step_parts));
    }
    const int64_t own = ceil_div(turns, tile.row_blocks);
    const auto serial = static_cast<double>(own * ceil_div(tile.row_blocks * across, places));
    const auto busiest = static_cast<double>(own * ceil_div(tile.row_blocks * across, hardware.multiprocessors));
    const auto vectors = static_cast<double>(std::ranges::count(routes_.loads, Route::kVector));
    const double work = 3 + arithmetic_cost(kernel_.program) + 2 * vectors + 2 * length(kernel_.reductions);
    const double epilogue = phases * 4.4 * tile.warp_columns * work;  // Of one warp.
    const double waits = vectors > 0 ? phases * 1100.0 * tile.warp_columns / 4 / tile.epilogue.rows : 0;
    tile.serial_steps = serial * steps;
    tile.busiest_steps = busiest * steps;
    tile.busiest_epilogues = busiest * epilogue * tile.warps() / 4;

    const double bandwidth = hardware.bytes_per_cycle * hardware.multiprocessors;
    const double memory = static_cast<double>(bytes) / bandwidth;
    // Each further part is written and read again, and the lanes that merge them wait longer.
    tile.merging =
        static_cast<double>(tile.splits() - 1) * (8 + 6.0 * static_cast<double>(elements(kernel_.shape)) / bandwidth);
    const double cycles =
        overlapped({tile.busiest_steps * tile.step_cycles(hardware) + tile.busiest_epilogues,
                    tile.serial_steps * tile.step_latency(hardware) + serial * (epilogue + waits), memory});
    return {tile.name(products_[0].transposed ? "dgrad" : "conv") + (is_split_ ? "_split" : ""), cycles + tile.merging,
            tile};
  }

  [[nodiscard]] Arguments arguments(const MmaConvCover& tile, const ProgramCode& program) const {
    const KernelPlan& plan = context_.plan;
    Arguments all;
    for (const Product& product : products_) {
      const auto weights = [&](int64_t count) { return pieces_of(plan, product.w, count); };
      const int64_t inputs = channels(product.x.shape) / groups_;
      Arguments own;
      const Operand& x = has_prologue() ? x_.tiles[0] : product.x;
      add_pieces(own, "x", plan, x);
      add_pieces(own, "w", plan, product.w);
      own.add("input", make_lattice(plan, x));
      own.add("inputs", to_index(inputs));
      own.add("pieces", pieces_of(plan, product.x, inputs));
      own.add("steps", to_index(steps_of(product, tile)));  // Of a tap.
      own.add("tap_pitch", weights(channels(product.w.shape)));
      own.add("w_pitch", weights(channels(product.w.shape) * taps(product.window)));
      own.add("filter_pitch", weights(elements(product.w.shape) / (groups_ * batches_)));
      all.add("products[]", own);
    }
    all.add("Program", "program", program.fields);

    check_fits_index(tile.row_tiles * std::max(tile.columns, static_window(products_[0]).phases()));
    const Volume output = as_volume(output_);
    Arguments tiling;
    tiling.add("grid", make_voxel_grid(tile.grid));
    tiling.add("output", make_lattice(output, {output.d * output.h * output.w, output.h * output.w, output.w, 1}));
    tiling.add("channel_tiles", make_divisor(groups_ * tile.group_tiles));
    tiling.add("group_tiles", make_divisor(tile.group_tiles));
    tiling.add("parts", make_divisor(tile.splits()));
    tiling.add("tap_parts", make_divisor(tile.tap_parts));
    tiling.add("step_parts", make_divisor(tile.step_parts));
    tiling.add("channels", to_index(filters_));
    tiling.add("row_blocks", to_index(tile.row_blocks));
    tiling.add("row_tiles", to_index(tile.row_tiles));
    tiling.add("image_tiles", make_divisor(tile.row_tiles / images_));
    tiling.add("image_pixels", to_index(pixel_count(tile.grid) / images_));
    tiling.add("image_rows", to_index(matrix_.rows() / images_));
    tiling.add("reversed", context_.reversed ? 1 : 0);
    all.add("tiling", tiling);
    return all;
  }

  const Context& context_;
  std::span<const Kernel> kernels_;
  const Kernel& kernel_;
  const std::vector<Product>& products_;
  TiledOperand x_;
  int64_t groups_ = products_[0].groups;
  int64_t batches_ = products_[0].batches;
  int64_t filters_ = channels(kernel_.shape) / groups_;  ///< Of a group.
  bool is_split_ = writes_parts(context_.plan, kernel_);
  bool reduces_images_ = kernel_.reduced.begin > 0;
  Matrix matrix_{kernel_.shape, length(kernel_.shape) - 1, tiles_by_image(kernel_) ? 1 : 0};
  int64_t images_ = matrix_.sliced > 0 ? kernel_.shape[0] : batches_;  ///< That have tiles of their own.
  Routes routes_ = routes_of(context_, kernel_, matrix_, width());
  Shape output_;
};

bool is_mma_conv(const Context& context, std::span<const Kernel> kernels) {
  return std::holds_alternative<Convolution>(kernels[0].core) && MmaProblem(context, kernels).is_possible();
}

Launch launch_mma_conv(Context& context, const Step& step, const Candidate& candidate) {
  const auto& tile = std::any_cast<const MmaConvCover&>(candidate.tile);
  const MmaProblem problem(context, step.kernels);
  context.set_parts(step.kernels[0], problem.parts(tile));
  if (writes_parts(context.plan, step.kernels[0]))
    context.set_parts(step.kernels[0].stores[0].buffer, tile.splits(), Route::kSplitSum);
  return problem.launch(candidate.name, tile);
}

double mma_conv_time(const KernelPlan& plan, const Step& step, const Launch& launch, const Hardware& hardware) {
  return std::any_cast<const MmaConvCover&>(launch.chosen.tile).microseconds(plan, step, hardware) +
         Irregular(plan, step.kernels[0]).odd / 1.3e5;
}

}  // namespace

constexpr Skeleton kMmaConv{
    .name = "mma_conv",
    .takes_prologues = true,
    .multiplies = mma_takes,
    .accepts = is_mma_conv,
    .packs_masks =
        [](const Context& context, const Kernel& kernel) {
          return MmaProblem(context, {&kernel, 1}).width() > 1;
        },
    .candidates =
        [](const Context& context, const Step& step) {
          return MmaProblem(context, step.kernels).candidates(summarize(context.plan, step).bytes);
        },
    .launch = launch_mma_conv,
    .microseconds = mma_conv_time};

}  // namespace spotweld::cuda
