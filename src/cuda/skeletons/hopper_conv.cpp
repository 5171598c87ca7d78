#include "cuda/skeletons/hopper_conv.hpp"

#include "base/check.hpp"
#include "cuda/skeletons/packing.hpp"
#include "cuda/skeletons/streaming.hpp"
#include "cuda/skeletons/traffic.hpp"
#include "plan/summary.hpp"

namespace spotweld::cuda {
namespace {

/// Beyond these, an epilogue's tensors move element by element, so that the main loop keeps its shared memory.
constexpr int kMaxTileLoads = 3;
constexpr int kMaxTileStores = 2;
/// Columns in registers, masks and reductions all take room beside the accumulator.
constexpr int kMaxPorts = 24;

/// Masks and tensors of 8 or 16 bits pass through the slots, or else those of fp32, in two tiles each.
/// Other vectors become elements.
void take_slot(Route& route, const Buffer& buffer, bool is_store, bool is_wide, Slotted& slotted) {
  if (route != Route::kVector) return;
  // The mover counts offsets in 16-byte pieces, in 31 bits.
  const bool is_narrow = is_half(buffer.dtype) || (is_store ? size_of(buffer.dtype) == 1 : is_quantized(buffer.dtype));
  const int tiles = is_wide ? 2 : 1;
  const bool fits =
      (is_wide ? buffer.dtype == DType::Float32 : is_narrow) && tiles * elements(buffer.shape) < int64_t{1} << 33;
  if (buffer.is_bits) {
    ++slotted.masks;
  } else if (fits && slotted.tiles < (is_store ? tiles * kMaxTileStores : kMaxTileLoads)) {
    slotted.tiles += tiles;
  } else {
    route = Route::kElement;
  }
}

template <class Port>
bool has_narrow_vector(const std::vector<Buffer>& buffers, const std::vector<Port>& ports,
                       const std::vector<Route>& routes) {
  for (int i = 0; i < length(ports); ++i) {
    const DType dtype = buffers[ports[i].buffer].dtype;
    if (routes[i] == Route::kVector && (is_half(dtype) || is_quantized(dtype))) return true;
  }
  return false;
}

void use_tma(ConvProblem& conv) {
  const Kernel& kernel = conv.kernel;
  const auto upgrade = [&](Route& route, const Access& access) {
    const bool is_tile = size_of(conv.context.plan.dtype(access)) > 1 && as_tile(access, conv.matrix);
    if (route == Route::kVector && is_tile) route = Route::kTile;
  };
  for (int i = 0; i < length(kernel.program.loads); ++i) upgrade(conv.routes.loads[i], kernel.program.loads[i]);
  for (int i = 0; i < length(kernel.stores); ++i) upgrade(conv.routes.stores[i], destination(kernel, kernel.stores[i]));
}

bool is_hopper_conv(const Context& context, std::span<const Kernel> kernels) {
  const Kernel& kernel = kernels[0];
  if (!std::holds_alternative<Convolution>(kernel.core) || writes_parts(context.plan, kernel)) return false;
  const ConvProblem conv(context, kernels);
  const auto suits = [&](const Product& product) {
    const StaticWindow window = static_window(product);
    return product.groups == 1 && suits_hopper(context, product.x, product.tf32) &&
           fits_im2col(product.x, window, conv.grid) &&
           (!window.transposed || (is_half(context.plan.dtype(product.w)) && conv.grid.c % 8 == 0));
  };
  const int ports = length(conv.routes.loads) + length(kernel.stores) + 4 * length(kernel.reductions);
  if (kernel.real != DType::Float32 || ports > kMaxPorts || !std::ranges::all_of(conv.products, suits)) return false;
  // Beside a fused weight gradient, a prologue has too little shared memory to pay.
  if (!kernels.back().has_core()) return is_product_with_prologue(kernels, conv.x) && !conv_candidates(conv, 0).empty();
  return conv.wgrads.empty() || (conv.routes.stores[0] == Route::kVector && kernel.stores[0].strides.empty() &&
                                 !conv_candidates(conv, 0).empty());
}

/// Whether the wide kernel's tensors move as well as the narrow one's.
bool keeps_routes(const ConvProblem& narrow, const ConvProblem& wide) {
  const auto [pixels, width] = wide.columns;
  const bool splits_masks = pixels == 1 || width == 16 || width == 32 || width % kBox == 0;
  const auto elements = [](const ConvProblem& conv) {
    return std::ranges::count(conv.routes.loads, Route::kElement) +
           std::ranges::count(conv.routes.stores, Route::kElement);
  };
  return elements(wide) <= elements(narrow) && (splits_masks || wide.in.masks + wide.out.masks == 0);
}

std::vector<Candidate> all_candidates(const Context& context, const Step& step) {
  const int64_t bytes = summarize(context.plan, step).bytes;
  const ConvProblem conv(context, step.kernels);
  std::vector<Candidate> candidates = conv_candidates(conv, bytes);
  const Product& product = conv.products[0];
  if (length(step.kernels) + length(conv.products) > 2 || product.swapped || product.batches > 1 ||
      !is_half(context.plan.dtype(product.x)))
    return candidates;
  for (const Packing& packing : product.transposed ? packings(conv.kernel.shape, product.x.shape, product.window)
                                                   : packings(product.x.shape, conv.kernel.shape, product.window)) {
    const std::optional<Kernel> kernel = widened(conv.kernel, packing);
    if (!kernel) continue;
    const ConvProblem wide(context, {&*kernel, 1}, packing);
    if (keeps_routes(conv, wide) && fits_im2col(wide.products[0].x, wide.first, wide.grid))
      std::ranges::move(conv_candidates(wide, bytes), std::back_inserter(candidates));
  }
  return candidates;
}

Arguments conv_arguments(const ConvProblem& conv, const ConvCover& tile, const ProgramCode& program) {
  const KernelPlan& plan = conv.context.plan;
  const int pixels = tile.halo > 0 ? (tile.pixels + tile.halo) / 2 : tile.pixels;  // Of one load.
  Arguments arguments;
  for (const Product& product : conv.products) {
    const StaticWindow window = static_window(product);
    for (const Operand& x : conv.x.prologue != nullptr ? conv.x.tiles : std::vector{product.x}) {
      arguments.add("x[]", window.is_matrix ? matrix_map(plan, x.access, x.shape, pixels)
                                            : im2col_map(plan, x, window, tile.grid, pixels));
    }
  }
  for (const Product& product : conv.products)
    arguments.add("w[]", filter_map(plan, product, conv.packing, tile.filters));
  arguments.add("epilogue", epilogue_arguments(plan, conv.kernel, conv.matrix, conv.routes, "Program", program));

  Arguments wgrad;
  for (const auto& [box, narrow, result] : conv.wgrads)
    wgrad.add("maps[]", matrix_map(plan, narrow->access, narrow->shape, kBox));
  for (const FusedBox& fused : conv.wgrads) wgrad.add("boxes[]", fused.box);
  for (const FusedBox& fused : conv.wgrads) wgrad.add_pointer("float", "parts[]", fused.result);
  if (conv.wgrads.empty()) wgrad.add("unused", TensorMap{});
  arguments.add("wgrad", wgrad);

  check_fits_index(tile.row_tiles * tile.pixels);
  Arguments tiling;
  tiling.add("grid", make_grid(tile.grid.h, tile.grid.w));
  if (conv.output.size() == 5) tiling.add("depths", make_depths(tile.grid.d, conv.output[1]));
  tiling.add("output", make_extent(conv.output));
  tiling.add("channel_tiles", make_divisor(conv.channel_tiles(tile)));
  tiling.add("row_blocks", to_index(tile.row_blocks));
  tiling.add("row_tiles", to_index(tile.row_tiles));
  if (tile.by_image) {
    tiling.add("image_tiles", make_divisor(tile.row_tiles / conv.images));
    tiling.add("image_pixels", to_index(pixel_count(tile.grid) / conv.images));
    tiling.add("image_rows", to_index(conv.matrix.rows() / conv.images));
  }
  tiling.add("reversed", conv.context.reversed ? 1 : 0);
  arguments.add("tiling", tiling);
  for (const Product& product : conv.products) arguments.add("chunks[]", to_index(conv.chunks(product)));
  return arguments;
}

Launch launch_hopper_conv(Context& context, const Step& step, const Candidate& candidate) {
  const auto tile = std::any_cast<ConvCover>(candidate.tile);
  const auto wide = tile.packing.is_used() ? widened(step.kernels[0], tile.packing) : std::nullopt;
  ConvProblem conv(context, wide ? std::span(&*wide, 1) : step.kernels, tile.packing);
  if (conv.is_dense(tile)) use_tma(conv);
  const int64_t blocks = std::min(tile.row_blocks, tile.row_tiles / (tile.reduces_images ? conv.images : 1));
  context.set_parts(conv.kernel, blocks * (tile.channels == kBox ? 2 : 1) * conv.columns.pixels);
  for (const FusedBox& fused : conv.wgrads) {
    if (fused.box.first_channel == 0) context.set_parts(fused.result, tile.row_blocks, Route::kSplitSum);
  }

  std::vector<std::string> windows;
  for (const Product& product : conv.products) windows.push_back(to_source(static_window(product)));
  const std::string type = fmt::format(
      "HopperConv<{}, {}, Arguments,\n  ConvTile{{.channels = {}, .pixels = {}, .halo = {}, .resident = {}, "
      ".by_image = {}, .ragged = {}, .reduces_images = {}, .batched = {}, .quarters = {}, .used_quarters = {:#x}, "
      ".packing = {}, .filters = {}, .x_tiles = {}, .pixel_stages = {}, .weight_stages = {}, .slots = {}, "
      ".wgrad_boxes = {}, .wgrad_stages = {}, .unrolled = {}}},\n  {}>",
      type_name(context.plan.dtype(conv.products[0].x)), type_name(context.plan.dtype(conv.products[0].w)),
      tile.channels, tile.pixels, tile.halo, tile.resident, tile.by_image, tile.ragged, tile.reduces_images,
      tile.batched, tile.quarters, tile.used_quarters, to_source(tile.packing), tile.filters, tile.x_tiles,
      tile.pixel_stages, tile.weight_stages, tile.slots, tile.wgrad_boxes, tile.wgrad_stages, tile.unrolled,
      fmt::join(windows, ",\n  "));
  const ProgramCode program(context, conv.kernel, conv.matrix, conv.routes);
  Arguments arguments = conv_arguments(conv, tile, program);
  std::string definitions = program.definition("Program") + conv.x.add_program(arguments, context);
  if (wide) {
    const Arguments direct = direct_arguments(context.plan, step.kernels[0]);
    const StaticWindow narrow = static_window(std::get<Convolution>(step.kernels[0].core).products[0]);
    definitions += direct.definition("Direct");
    arguments.add(fmt::format("DirectConv<Direct, {}>", to_source(narrow)), "direct", direct);
  }
  return make_launch({to_index(tile.row_blocks * conv.channel_tiles(tile)), 3 * 128, shared_bytes(conv, tile)},
                     std::move(arguments), {candidate.name, "hopper_conv.cuh", definitions, type});
}

double hopper_conv_time(const KernelPlan& plan, const Step& step, const Launch& launch, const Hardware& hardware) {
  const Kernel& kernel = step.kernels[0];
  const Product& product = std::get<Convolution>(kernel.core).products[0];
  // TMA is slow to fill in what lies outside a tensor, and a second wave of blocks finds nothing in the cache.
  const auto& tile = std::any_cast<const ConvCover&>(launch.chosen.tile);
  const double slowdown = !fills_boxes(product.x)                          ? 1  // The cycles have that.
                          : tile.grid.c < kBox && !tile.resident           ? 1.7
                          : launch.shape.blocks > hardware.multiprocessors ? 1.2
                                                                           : 1;
  // A block takes a tile's phases one by one, and looks at every tap in each.
  const StaticWindow window = static_window(product);
  const int phases = window.phases();
  const int64_t tiles = ceil_div(elements(kernel.shape), int64_t{phases} * 128 * 128 * launch.shape.blocks);
  const double scan = phases == 1 ? 0 : 0.055 * static_cast<double>(phases * taps(product.window) * tiles);
  const Irregular moved(plan, kernel);
  return 2.4 + slowdown * launch.chosen.cycles / hardware.cycles_per_microsecond + scan + moved.odd / 1.3e5 +
         (moved.transposed_loads + moved.transposed_stores) / 2.6e5 + (product.tf32 ? 0 : moved.wide / 5e5);
}

}  // namespace

ConvProblem::ConvProblem(const Context& context, std::span<const Kernel> kernels, const Packing& packing)
    : context(context),
      kernel(kernels[0]),
      products(std::get<Convolution>(kernel.core).products),
      x(context, kernels, products[0].x),
      packing(packing) {
  matrix.sliced = tiles_by_image(kernel) ? 1 : 0;
  images = matrix.sliced > 0 ? kernel.shape[0] : batches;
  routes = routes_of(context, kernel, matrix, kVectorWidth);
  const bool slides = std::ranges::any_of(products, [](const Product& product) { return !product.window.empty(); });
  output = slides ? Shape(kernel.shape.begin(), kernel.shape.begin() + matrix.split) : Shape{1, 1, matrix.rows()};
  output.push_back(matrix.columns());
  const auto [n, d, h, w, c] = as_volume(output);
  grid = {n, ceil_div(d, first.d.divisor), ceil_div(h, first.h.divisor), ceil_div(w, first.w.divisor), c};
  for (const Product& product : products) {
    steps += taps(product.window) * chunks(product);
    quarters = std::max(quarters, to_index(std::min<int64_t>(4, ceil_div(row_bytes(product.x), 32))));
  }
  for (const Kernel& other : cores_of(kernels).subspan(1)) {
    const auto& gradient = std::get<WeightGradient>(other.core);
    const bool is_dy = gradient.dy.access.buffer == kernel.stores[0].buffer;
    const Operand& narrow = is_dy ? gradient.x : gradient.dy;
    const int count = to_index(channels(narrow.shape));
    for (int channel = 0; channel < count; channel += kBox) {
      wgrads.push_back({{channel, count, is_dy ? count : 1, is_dy ? 1 : to_index(grid.c)}, &narrow, gradient.result});
    }
  }
  const std::vector<Buffer>& buffers = context.plan.buffers;
  // A warp's outputs overwrite its own inputs only if all have one width.
  const bool is_wide = !has_narrow_vector(buffers, kernel.program.loads, routes.loads) &&
                       !has_narrow_vector(buffers, kernel.stores, routes.stores);
  for (int i = 0; i < length(kernel.program.loads); ++i) {
    // The mover looks for a row once, for all its 64 channels.
    const auto cuts_rows = [&](const Guard& guard) {
      const auto& steps = guard.coordinate.steps;
      return std::any_of(steps.begin() + matrix.split, steps.end(), std::identity{});
    };
    const Access& load = kernel.program.loads[i];
    if (routes.loads[i] == Route::kVector && std::ranges::any_of(load.guards, cuts_rows))
      routes.loads[i] = Route::kElement;
    take_slot(routes.loads[i], buffers[load.buffer], false, is_wide, in);
  }
  for (int i = 0; i < length(kernel.stores); ++i)
    take_slot(routes.stores[i], buffers[kernel.stores[i].buffer], true, is_wide, out);
}

constexpr Skeleton kHopperConv{.name = "hopper_conv",
                               .takes_prologues = true,
                               .multiplies = wgmma_takes,
                               .accepts = is_hopper_conv,
                               .packs_masks = [](const Context&, const Kernel&) { return true; },
                               .candidates = all_candidates,
                               .launch = launch_hopper_conv,
                               .microseconds = hopper_conv_time};

}  // namespace spotweld::cuda
