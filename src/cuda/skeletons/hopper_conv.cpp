#include "base/check.hpp"
#include "cuda/codegen/program.hpp"
#include "cuda/skeletons/hopper.hpp"
#include "plan/summary.hpp"

namespace spotweld::cuda {
namespace {

/// Beyond these, an epilogue's tensors move element by element, so that the main loop keeps its shared memory.
constexpr int kMaxTileLoads = 3;
constexpr int kMaxTileStores = 2;
/// Columns in registers, masks and reductions all take room beside the accumulator.
constexpr int kMaxPorts = 24;

struct ConvTile {
  int channels = 0;
  int pixels = 0;
  bool halo = false;
  bool resident = false;
  int pixel_stages = 2;
  int weight_stages = 2;
  int slots = 2;
  int wgrad_stages = 1;
  int64_t width = 0;  ///< Of the grid of pixels.
  int64_t row_tiles = 0;
  int64_t row_blocks = 0;
  double cycles = 0;

  [[nodiscard]] int pixel_bytes() const { return (pixels + (halo ? kHalo : 0)) * 128; }
  [[nodiscard]] int weight_bytes() const { return channels * 128; }
};

/// What passes through shared memory, in one direction.
struct Slotted {
  int tiles = 0;
  int masks = 0;

  [[nodiscard]] int bytes() const { return tiles * kBoxBytes + masks * kBox * 8; }
};

struct Wgrad {
  NarrowBox box;
  const Operand* operand;
  BufferId result;
};

class ConvLauncher {
 public:
  ConvLauncher(const Context& context, std::span<const Kernel> kernels)
      : context_(context),
        kernel_(kernels[0]),
        products_(std::get<Convolution>(kernel_.core).products),
        first_(static_window(products_[0])),
        phases_(first_.h.divisor * first_.w.divisor),
        batches_(products_[0].batches),
        output_(kernel_.shape.size() == 4 && batches_ == 1
                    ? kernel_.shape
                    : Shape{batches_, 1, rows(kernel_.shape) / batches_, channels(kernel_.shape)}),
        height_(ceil_div(output_[1], first_.h.divisor)),
        width_(ceil_div(output_[2], first_.w.divisor)) {
    for (const Product& product : products_) {
      steps_ += taps(product.window) * chunks(product);
      quarters_ = std::max(quarters_, std::min<int64_t>(4, ceil_div(row_bytes(product.x), 32)));
    }
    for (const Kernel& kernel : kernels.subspan(1)) {
      const auto& gradient = std::get<WeightGradient>(kernel.core);
      const bool is_dy = gradient.dy.access.buffer == kernel_.stores[0].buffer;
      const Operand& narrow = is_dy ? gradient.x : gradient.dy;
      const int count = to_index(channels(narrow.shape));
      for (int first = 0; first < count; first += kBox) {
        wgrads_.push_back(
            {{first, count, is_dy ? count : 1, is_dy ? 1 : to_index(output_[3])}, &narrow, gradient.result});
      }
    }
    choose_routes();
  }

  [[nodiscard]] bool is_legal() const {
    const auto suits = [&](const Product& product) {
      const StaticWindow window = static_window(product);
      return product.groups == 1 && suits_hopper(context_, product.x) &&
             fits_im2col(product.x, window, height_, width_) &&
             (!window.transposed || (is_half(context_.plan.dtype(product.w)) && output_[3] % 8 == 0));
    };
    const int ports = length(routes_.loads) + length(kernel_.stores) + 4 * length(kernel_.reductions);
    if (!wgrads_.empty() && (routes_.stores[0] != Route::kVector || !kernel_.stores[0].strides.empty())) return false;
    return kernel_.real == DType::Float32 && ports <= kMaxPorts && std::ranges::all_of(products_, suits) &&
           (wgrads_.empty() || !candidates().empty());
  }

  Launch launch(Context& context, const Step& step) {
    bytes_ = summarize(context.plan, step).bytes;
    Launch launch;
    const ConvTile tile = choose_tile(candidates(), context, launch);
    if (is_dense(tile)) use_tma();
    context.set_parts(kernel_, tile.row_blocks * (tile.channels == kBox ? 2 : 1));
    for (const Wgrad& wgrad : wgrads_) {
      if (wgrad.box.first_channel == 0) context.set_parts(wgrad.result, tile.row_blocks, Route::kSplitSum);
    }

    const ProgramCode program(context, kernel_, matrix_of(kernel_), routes_);
    launch.shape = {to_index(tile.row_blocks * channel_tiles(tile)), 3 * 128, shared_bytes(tile)};
    pack(launch.arguments, tile, program);

    std::vector<std::string> windows;
    for (const Product& product : products_) windows.push_back(to_source(static_window(product)));
    const std::string definitions = fmt::format(
        "{}\nusing Kernel = HopperConv<{}, {}, ConvTile{{{}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}}}, Program, "
        "{}>;\n"
        "using Arguments = Kernel::Arguments;\n"
        "static_assert(sizeof(Arguments) == {} && sizeof(Kernel::Shared) <= {});\n",
        program.definition("Program"), type_name(context_.plan.dtype(products_[0].x)),
        type_name(context_.plan.dtype(products_[0].w)), tile.channels, tile.pixels, tile.halo, tile.resident,
        batches_ > 1, quarters_, tile.pixel_stages, tile.weight_stages, tile.slots, wgrads_.size(), tile.wgrad_stages,
        has_light_epilogue(tile), fmt::join(windows, ", "), launch.arguments.size(), launch.shape.shared_bytes);
    const std::string name =
        fmt::format("{}_{}x{}{}{}{}", products_[0].transposed ? "dgrad" : "conv", tile.channels, tile.pixels,
                    tile.halo ? "_halo" : "", tile.resident ? "_resident" : "", wgrads_.empty() ? "" : "_wgrad");
    launch.source = make_source(name, "hopper_conv.cuh", definitions, "384, 1", "Kernel(args).run()");
    return launch;
  }

 private:
  [[nodiscard]] int64_t row_bytes(const Operand& operand) const {
    return channels(operand.shape) * size_of(context_.plan.dtype(operand));
  }
  [[nodiscard]] int64_t chunks(const Product& product) const { return ceil_div(row_bytes(product.x), 128); }
  /// Whether pixels are computed in the order of memory.
  [[nodiscard]] bool is_dense(const ConvTile& tile) const { return !tile.halo && phases_ == 1 && batches_ == 1; }
  [[nodiscard]] int64_t channel_tiles(const ConvTile& tile) const { return ceil_div(output_[3], tile.channels); }

  /// What the epilogue keeps in registers, in no particular unit.
  [[nodiscard]] int epilogue_load() const {
    return length(kernel_.program.loads) + 2 * length(kernel_.stores) + 3 * length(kernel_.reductions);
  }
  [[nodiscard]] bool moves_elements() const {
    return contains(routes_.loads, Route::kElement) || contains(routes_.stores, Route::kElement);
  }
  [[nodiscard]] bool has_light_epilogue(const ConvTile& tile) const {
    return tile.channels > kBox && in_.tiles == 0 && wgrads_.empty() && !moves_elements() && epilogue_load() <= 6 &&
           arithmetic_cost(kernel_.program) <= kLightArithmetic;
  }

  /// Tensors of 16 bits pass through the slots, and so do stores of 8.
  Route through_slot(Route route, BufferId id, Slotted& slotted, int limit) const {
    if (route != Route::kVector) return route;
    if (context_.plan.buffers[id].is_bits) {
      ++slotted.masks;
      return route;
    }
    const Buffer& buffer = context_.plan.buffers[id];
    const bool fits = is_half(buffer.dtype) || (&slotted == &out_ && size_of(buffer.dtype) == 1);
    // The mover counts offsets in 16-byte pieces, in 31 bits.
    if (!fits || slotted.tiles == limit || elements(buffer.shape) >= int64_t{1} << 33) return Route::kElement;
    ++slotted.tiles;
    return route;
  }

  void choose_routes() {
    routes_ = routes_of(context_, kernel_, matrix_of(kernel_), kVectorWidth);
    for (int i = 0; i < length(kernel_.program.loads); ++i) {
      routes_.loads[i] = through_slot(routes_.loads[i], kernel_.program.loads[i].buffer, in_, kMaxTileLoads);
    }
    for (int i = 0; i < length(kernel_.stores); ++i) {
      routes_.stores[i] = through_slot(routes_.stores[i], kernel_.stores[i].buffer, out_, kMaxTileStores);
    }
  }

  void use_tma() {
    const auto upgrade = [&](Route& route, const Access& access) {
      const bool is_tile = is_half(context_.plan.dtype(access)) && spotweld::is_dense(access, kernel_.shape);
      if (route == Route::kVector && is_tile) route = Route::kTile;
    };
    for (int i = 0; i < length(kernel_.program.loads); ++i) upgrade(routes_.loads[i], kernel_.program.loads[i]);
    for (int i = 0; i < length(kernel_.stores); ++i)
      upgrade(routes_.stores[i], destination(kernel_, kernel_.stores[i]));
  }

  [[nodiscard]] int shared_bytes(const ConvTile& tile) const {
    const int barriers = 16 * (tile.pixel_stages + tile.weight_stages + 2 * tile.slots + tile.wgrad_stages);
    const int tiles =
        std::max(1, 2 * tile.slots * std::max(in_.tiles, out_.tiles) + tile.wgrad_stages * length(wgrads_));
    const int masks = 2 * std::max(1, tile.slots * std::max(in_.masks, out_.masks));
    return static_cast<int>(round_up(tile.pixel_stages * tile.pixel_bytes() + tile.weight_stages * tile.weight_bytes() +
                                         tiles * kBoxBytes + masks * kBox * 8 + barriers,
                                     1024));
  }

  [[nodiscard]] double pixel_loads(const ConvTile& tile) const {
    return static_cast<double>(steps_) / phases_ / (tile.halo ? first_.w.size : 1);
  }

  /// Spends shared memory on whichever ring looks the shortest part of a tile ahead.
  [[nodiscard]] bool deepen(ConvTile& tile) const {
    const auto fits = [&] { return shared_bytes(tile) <= context_.hardware.shared_bytes; };
    struct Ring {
      int* depth;
      double uses_per_tile;
    };
    std::vector<Ring> rings{{&tile.pixel_stages, pixel_loads(tile)}};
    if (!tile.resident) rings.push_back({&tile.weight_stages, static_cast<double>(steps_) / phases_});
    const int chunks = tile.pixels / kBox;
    rings.push_back({&tile.slots, chunks * (in_.bytes() > 0 ? 1.5 : 0.7) / (tile.channels == kBox ? 2 : 1)});
    if (!wgrads_.empty()) {
      tile.wgrad_stages = 2;
      rings.push_back({&tile.wgrad_stages, 0.7 * tile.pixels / kBox});
    }
    if (!fits()) return false;
    while (!rings.empty()) {
      constexpr int kMaxDepth = 8;
      const auto ring =
          std::ranges::min_element(rings, {}, [](const Ring& r) { return (*r.depth - 1) / r.uses_per_tile; });
      ++*ring->depth;
      if (fits() && *ring->depth <= kMaxDepth) continue;
      --*ring->depth;
      rings.erase(ring);
    }
    return true;
  }

  /// Fitted to an H100's times for the layers of several networks, each under its best seven tiles.
  [[nodiscard]] double cycles(const ConvTile& tile) const {
    const bool takes_turns = tile.channels == kBox;
    const double steps = static_cast<double>(steps_) / phases_;
    const double outputs = tile.channels * tile.pixels;
    const double chunks = tile.pixels / static_cast<double>(kBox);
    const double multiply = steps * outputs * 16 * static_cast<double>(quarters_) / context_.hardware.macs_per_cycle *
                            (0.833 + 13.6 / tile.pixels) * (tile.halo && channel_tiles(tile) > 2 ? 1.1 : 1);
    const double work =
        arithmetic_cost(kernel_.program) + in_.tiles + 2 * (in_.masks + out_.masks + length(kernel_.reductions));
    const double epilogue = chunks * (713 + 136 * work + (is_dense(tile) ? 0 : 144) + 568 * length(wgrads_));
    // A mask's shuffles are slow beside the other warpgroup's products, which shows where those are the limit.
    const bool shuffles = in_.masks + out_.masks > 0 && in_.tiles == 0 && channel_tiles(tile) > 2;
    const double turn = multiply + (shuffles ? 450 : 0);
    const double compute = takes_turns ? overlapped({turn, (turn + epilogue) / 2}) : multiply + 0.918 * epilogue;

    const double weight_loads = tile.resident ? 0 : steps;
    const double slotted = 2 * (in_.tiles + out_.tiles) * outputs + length(wgrads_) * chunks * kBoxBytes;
    const double transfer =
        (pixel_loads(tile) * tile.pixel_bytes() + weight_loads * tile.weight_bytes() + slotted) / 56.3;
    // A ring turns over once in the memory's latency, at best.
    const double per_tile = overlapped({compute, transfer, pixel_loads(tile) * 1890 / (tile.pixel_stages - 1),
                                        weight_loads * 1660 / std::max(1, tile.weight_stages - 1),
                                        in_.tiles > 0 ? chunks * 1660 / tile.slots / (takes_turns ? 2 : 1) : 0});

    const int64_t waves = ceil_div(tile.row_blocks * channel_tiles(tile), context_.hardware.multiprocessors);
    const auto items = static_cast<double>(waves * ceil_div(tile.row_tiles, tile.row_blocks) * phases_);
    // DRAM prefers long runs, and 64 channels of a wider tensor are 128 bytes. Only a shallow product feels that.
    const double memory = static_cast<double>(bytes_) / context_.hardware.multiprocessors / 14.6 *
                          (takes_turns && channel_tiles(tile) > 1 && steps <= 2 ? 1.063 : 1);
    return overlapped({items * per_tile, memory}) + 0.242 * epilogue;
  }

  [[nodiscard]] std::vector<ConvTile> candidates() const {
    const auto padded = products_.size() == 1 ? halo_width(products_[0].x, first_, height_, width_) : std::nullopt;
    // The widest accumulator leaves few registers for a large epilogue.
    const int widest = epilogue_load() > 18 || moves_elements() ? 128 : 256;
    std::vector<ConvTile> tiles;
    for (const bool halo : {false, true}) {
      for (const int channels : {128, 64}) {
        for (int pixels = widest; pixels > 0; pixels -= kBox) {
          if ((halo && !padded) || (channels > kBox && output_[3] <= kBox)) continue;
          if (!wgrads_.empty() &&
              (halo || channels == kBox || length(wgrads_) > 2 || pixels + kBox * length(wgrads_) > 256))
            continue;
          ConvTile tile{.channels = channels,
                        .pixels = pixels,
                        .halo = halo,
                        .width = halo           ? padded.value_or(0)
                                 : batches_ > 1 ? round_up(width_, pixels)
                                                : width_};
          tile.row_tiles = ceil_div(output_[0] * height_ * tile.width, pixels);
          tile.row_blocks =
              std::clamp<int64_t>(context_.hardware.multiprocessors / channel_tiles(tile), 1, tile.row_tiles);
          if (!kernel_.reductions.empty() || !wgrads_.empty())
            tile.row_blocks = std::min(tile.row_blocks, context_.max_parts);
          add_best_variant(tile, tiles);
        }
      }
    }
    return tiles;
  }

  void add_best_variant(ConvTile tile, std::vector<ConvTile>& tiles) const {
    ConvTile resident = tile;
    resident.resident = true;
    resident.weight_stages = static_cast<int>(std::min<int64_t>(steps_, 1000));
    std::optional<ConvTile> best;
    for (ConvTile* variant : {&resident, &tile}) {
      if ((variant->resident ? phases_ * batches_ > 1 : !wgrads_.empty()) || !deepen(*variant)) continue;
      variant->cycles = cycles(*variant);
      if (!best || variant->cycles < best->cycles) best = *variant;
    }
    if (best) tiles.push_back(*best);
  }

  /// In the order of `HopperConv::Arguments`.
  void pack(Arguments& arguments, const ConvTile& tile, const ProgramCode& program) const {
    const KernelPlan& plan = context_.plan;
    for (const Product& product : products_) {
      if (const StaticWindow window = static_window(product); window.is_matrix) {
        add_matrix_map(arguments, plan, product.x.access, product.x.shape, tile.pixels);
      } else {
        add_im2col_map(arguments, plan, product.x, window, height_, tile.width,
                       tile.halo ? (tile.pixels + kHalo) / 2 : tile.pixels);
      }
    }
    for (const Product& product : products_) add_filter_map(arguments, plan, product);
    add_epilogue(arguments, plan, kernel_, routes_, program);

    for (const Wgrad& wgrad : wgrads_)
      add_matrix_map(arguments, plan, wgrad.operand->access, wgrad.operand->shape, kBox);
    for (const Wgrad& wgrad : wgrads_) arguments.add(wgrad.box);
    for (const Wgrad& wgrad : wgrads_) arguments.add_pointer(wgrad.result);
    if (wgrads_.empty()) arguments.add(TensorMap{});
    arguments.align(alignof(TensorMap));

    check_fits_index(tile.row_tiles * tile.pixels);
    arguments.add(ConvTiling{make_grid(height_, tile.width), make_extent(output_), make_divisor(channel_tiles(tile)),
                             to_index(tile.row_blocks), to_index(tile.row_tiles), context_.reversed ? 1 : 0});
    for (const Product& product : products_) arguments.add(to_index(chunks(product)));
    arguments.align(alignof(TensorMap));
  }

  const Context& context_;
  const Kernel& kernel_;
  const std::vector<Product>& products_;
  StaticWindow first_;
  int phases_;
  int64_t batches_;
  Shape output_;
  int64_t height_;  ///< Of one phase's pixels.
  int64_t width_;
  int64_t steps_ = 0;  ///< Of a tile, over all its phases.
  int64_t quarters_ = 1;
  int64_t bytes_ = 0;
  std::vector<Wgrad> wgrads_;
  Routes routes_;
  Slotted in_;
  Slotted out_;
};

}  // namespace

bool is_hopper_conv(const Context& context, std::span<const Kernel> kernels) {
  return std::holds_alternative<Convolution>(kernels[0].core) && ConvLauncher(context, kernels).is_legal();
}

Launch launch_hopper_conv(Context& context, const Step& step) {
  return ConvLauncher(context, step.kernels).launch(context, step);
}

}  // namespace spotweld::cuda
