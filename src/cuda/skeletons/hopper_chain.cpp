// Each of the kernels is a narrow matrix product of the one before.
#include "base/check.hpp"
#include "cuda/skeletons/hopper.hpp"
#include "cuda/skeletons/traffic.hpp"

namespace spotweld::cuda {
namespace {

constexpr int kMaxChainStores = 2;
constexpr int kMaxChainChunks = 4;

const Product& only_product(const Kernel& kernel) { return std::get<Convolution>(kernel.core).products[0]; }
int boxes_of(const Shape& shape) { return to_index(ceil_div(channels(shape), kBox)); }

/// Matrices of 16 bits leave by TMA, masks in words, and any others element by element.
Routes layer_routes(const Context& context, const Kernel& kernel) {
  Routes routes = routes_of(context, kernel, matrix_of(kernel), kVectorWidth);
  int tiles = 0;
  for (int i = 0; i < length(kernel.stores); ++i) {
    const Access to = destination(kernel, kernel.stores[i]);
    if (context.plan.buffers[to.buffer].is_bits) continue;
    const bool is_tile = routes.stores[i] == Route::kVector && is_half(context.plan.dtype(to)) &&
                         row_pitch(to, kernel.shape) && tiles++ < kMaxChainStores;
    routes.stores[i] = is_tile ? Route::kTile : Route::kElement;
  }
  return routes;
}

bool is_narrow_layer(const Context& context, const Kernel& kernel) {
  const auto* convolution = std::get_if<Convolution>(&kernel.core);
  if (convolution == nullptr || convolution->products.size() > 1) return false;
  const Product& product = only_product(kernel);
  return product.window.empty() && product.batches == 1 && is_half(context.plan.dtype(product.x)) &&
         boxes_of(product.x.shape) <= kMaxChainChunks && boxes_of(kernel.shape) <= kChainBoxes &&
         kernel.reductions.empty() && kHopperConv.accepts(context, {&kernel, 1}) &&
         std::ranges::all_of(layer_routes(context, kernel).loads, is_column);
}

/// The store of `kernel` that is all of `next`'s operand, row for row; or -1.
int feeding_store(const Context& context, const Kernel& kernel, const Kernel& next) {
  const Operand& x = only_product(next).x;
  if (!is_result_of(kernel, x.access, x.shape)) return -1;
  const int store = store_of(kernel, x.access.buffer);
  return layer_routes(context, kernel).stores[store] == Route::kTile ? store : -1;
}

struct ChainRoom : ChainTile {
  int weight_tiles = 0;

  ChainRoom(const Context& context, std::span<const Kernel> layers)
      : ChainTile{.chunks = boxes_of(only_product(layers[0]).x.shape), .stores = 1} {
    for (const Kernel& layer : layers) {
      const auto routes = layer_routes(context, layer).stores;
      stores = std::max(stores, to_index(std::ranges::count(routes, Route::kTile)));
      masks = std::max(masks, to_index(std::ranges::count(routes, Route::kVector)));
      weight_tiles += boxes_of(only_product(layer).x.shape) * boxes_of(layer.shape);
    }
  }

  [[nodiscard]] int bytes(int warpgroups) const {
    constexpr int kBarrierBytes = 1024;
    const int each = (chunks + stores * kChainBoxes) * kBoxBytes + std::max(masks, 1) * kChainBoxes * kBox * 8;
    return weight_tiles * kBoxBytes + warpgroups * each + kBarrierBytes;
  }
};

bool is_hopper_chain(const Context& context, std::span<const Kernel> layers) {
  const auto is_narrow = [&](const Kernel& layer) { return is_narrow_layer(context, layer); };
  if (!std::ranges::all_of(layers, is_narrow)) return false;
  std::vector<BufferId> made;
  for (int i = 1; i < length(layers); ++i) {
    std::ranges::copy(writes(layers[i - 1]), std::back_inserter(made));
    if (count_reads(layers[i], made) != 1 || feeding_store(context, layers[i - 1], layers[i]) < 0) return false;
    if (context.plan.dtype(only_product(layers[i]).x) != context.plan.dtype(only_product(layers[0]).x)) return false;
  }
  // A lone warpgroup would have nothing to hide its waits behind.
  return ChainRoom(context, layers).bytes(2) <= context.hardware.shared_bytes;
}

Launch launch_hopper_chain(Context& context, const Step& step, const Candidate& /*candidate*/) {
  const std::vector<Kernel>& layers = step.kernels;
  KernelPlan& plan = context.plan;
  const ChainRoom room(context, layers);
  const auto is_light = [](const Kernel& layer) { return arithmetic_cost(layer.program) <= kLightArithmetic; };
  const int warpgroups =
      room.bytes(3) <= context.hardware.shared_bytes && std::ranges::all_of(layers, is_light) ? 3 : 2;
  const Operand& x = only_product(layers[0]).x;
  const int64_t blocks = std::min<int64_t>(ceil_div(rows(x.shape), kBox), context.hardware.multiprocessors);
  Arguments arguments;
  arguments.add("x", matrix_map(plan, x.access, x.shape, kBox));

  Instance instance{.name = fmt::format("chain_{}", layers.size()), .header = "hopper_chain.cuh"};
  std::vector<std::string> types;
  std::vector<std::string> values;
  for (int i = 0; i < length(layers); ++i) {
    const Kernel& layer = layers[i];
    const Product& product = only_product(layer);
    const Routes routes = layer_routes(context, layer);
    const ProgramCode program(context, layer, matrix_of(layer), routes);
    const std::string program_type = fmt::format("Program{}", i);
    Arguments fields;
    fields.add("w", filter_map(plan, product));
    fields.add("epilogue", epilogue_arguments(plan, layer, matrix_of(layer), routes, program_type, program));

    const int feeds = i + 1 < length(layers) ? feeding_store(context, layer, layers[i + 1]) : -1;
    const BufferId fed = feeds < 0 ? -1 : layer.stores[feeds].buffer;
    const bool sends_it = feeds < 0 || has_other_readers(plan, fed);
    if (!sends_it) plan.buffers[fed].bytes = 1;  // Never stored, but its tensor map needs an address.
    instance.definitions += fmt::format(
        "{1}{2}using Layer{0} = Layer<Fields{0}, LayerShape{{.chunks = {3}, .boxes = {4}, .transposed = {5}, "
        ".feeds = {6}, .sends_it = {7}}}>;\n\n",
        i, program.definition(program_type), fields.definition(fmt::format("Fields{}", i)), boxes_of(product.x.shape),
        boxes_of(layer.shape), static_window(product).transposed, feeds, sends_it);
    arguments.add(types.emplace_back(fmt::format("Layer{}", i)), fmt::format("layer{}", i), fields);
    values.push_back(fmt::format("args.layer{}", i));
  }
  arguments.add("rows", to_index(rows(x.shape)));
  arguments.add("reversed", context.reversed ? 1 : 0);

  instance.type =
      fmt::format("HopperChain<{}, ChainTile{{.warpgroups = {}, .chunks = {}, .stores = {}, .masks = {}}}, {}>",
                  type_name(plan.dtype(x)), warpgroups, room.chunks, room.stores, room.masks, fmt::join(types, ", "));
  instance.body = fmt::format("Kernel(args.x, args.rows, args.reversed).run({})", fmt::join(values, ", "));
  return make_launch({to_index(blocks), warpgroups * 128, room.bytes(warpgroups)}, std::move(arguments), instance);
}

}  // namespace

constexpr Skeleton kHopperChain{.name = "hopper_chain",
                                .only_chained = true,
                                .multiplies = wgmma_takes,
                                .accepts = is_hopper_chain,
                                .launch = launch_hopper_chain,
                                .microseconds = [](const KernelPlan& plan, const Step& step, const auto&...) {
                                  return contraction_time(plan, step);
                                }};

}  // namespace spotweld::cuda
