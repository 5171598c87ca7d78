#include "cuda/skeletons/hopper_relay.hpp"

#include "base/check.hpp"
#include "plan/summary.hpp"

namespace spotweld::cuda::relays {
namespace {

/// Of a product's depth in bytes, and of a layer's channels: what four lanes take in one turn.
constexpr int kLeastTurn = 32;

/// Whether all tensors have 8 or 16 bits, and move in vectors of so many channels.
bool moves_vectors(const Context& context, const Kernel& kernel, int width) {
  const Routes routes = routes_of(context, kernel, matrix_of(kernel), width);
  const auto moves = [&](Route route, BufferId buffer) {
    const DType dtype = context.plan.buffers[buffer].dtype;
    return route == Route::kVector && (is_half(dtype) || is_quantized(dtype));
  };
  for (int i = 0; i < length(routes.loads); ++i) {
    if (!is_column(routes.loads[i]) && !moves(routes.loads[i], kernel.program.loads[i].buffer)) return false;
  }
  for (int i = 0; i < length(routes.stores); ++i) {
    if (!moves(routes.stores[i], kernel.stores[i].buffer)) return false;
  }
  return channels(kernel.shape) % (4 * int64_t{width}) == 0;
}

bool has_plain_program(const Context& context, const Kernel& kernel) {
  return kernel.real == DType::Float32 && kernel.reductions.empty() && kernel.program.indices.empty() &&
         !kernel.stores.empty() && moves_vectors(context, kernel, kVectorWidth);
}

/// Tensors of one byte move best 16 channels at a time.
int width_of(const Context& context, std::span<const Kernel> kernels) {
  const auto is_byte = [&](const Store& store) { return size_of(context.plan.buffers[store.buffer].dtype) == 1; };
  const auto allows = [&](const Kernel& kernel) { return moves_vectors(context, kernel, 2 * kVectorWidth); };
  const bool is_wide = std::ranges::any_of(kernels.back().stores, is_byte) && std::ranges::all_of(kernels, allows);
  return is_wide ? 2 * kVectorWidth : kVectorWidth;
}

bool is_layer(const Context& context, const Kernel& kernel) {
  const auto* convolution = std::get_if<Convolution>(&kernel.core);
  const auto suits = [&](const Product& product) {
    const DType dtype = context.plan.dtype(product.x);
    const auto is_near = [&](int64_t stride) { return stride * size_of(dtype) < 1 << 30; };
    return suits_hopper(context, product.x) && (is_half(dtype) || dtype == DType::Int8 || dtype == DType::Float8E4M3) &&
           dtype == context.plan.dtype(product.w) && !product.transposed && product.window.size() < 3 &&
           product.groups * product.batches == 1 && channels(product.x.shape) * size_of(dtype) % kLeastTurn == 0 &&
           std::ranges::all_of(std::span(product.x.access.strides).subspan(1), is_near);
  };
  return convolution != nullptr && std::ranges::all_of(convolution->products, suits) &&
         has_plain_program(context, kernel);
}

/// Whether a kernel is a maximum over windows of stride 2, of nothing but a layer's result, which is alike in all rows.
bool pools(const Context& context, const Kernel& layer, const Kernel& kernel) {
  const auto* pooling = std::get_if<Pooling>(&kernel.core);
  if (pooling == nullptr || !pooling->maximum || pooling->window.size() != 2 || pooling->input != layer.shape)
    return false;
  const auto halves = [](const WindowAxis& w) { return w.stride == 2 && w.dilation == 1 && w.size / 2 == 1; };
  const Program& prologue = pooling->prologue;
  std::vector<Register> results;
  for (const Store& store : kernel.stores) results.push_back(store.value);
  const bool uses_tap = kernel.program.needed_for(results)[1];
  const auto& products = std::get<Convolution>(layer.core).products;
  return std::ranges::all_of(pooling->window, halves) && !uses_tap && prologue.loads.size() == 1 &&
         pooling->value == prologue.first_load() && is_result_of(layer, prologue.loads[0], layer.shape) &&
         layer.stores.size() == 1 && products.size() == 1 && products[0].window.size() == 2 &&
         std::ranges::all_of(routes_of(context, layer, matrix_of(layer), 1).loads, is_column) &&
         has_plain_program(context, kernel);
}

bool is_relay(const Context& context, std::span<const Kernel> kernels) {
  const std::optional<Relay> relay = Relay::of(context, kernels);
  return relay && !relay_candidates(*relay, 0).empty();
}

std::vector<Candidate> all_candidates(const Context& context, const Step& step) {
  const std::optional<Relay> relay = Relay::of(context, step.kernels);
  if (!relay) return {};
  int64_t bytes = summarize(context.plan, step).bytes;
  for (const Leg& layer : relay->layers) {
    if (!layer.sends_it) bytes -= context.plan.buffers[layer.kernel->stores[layer.feeds].buffer].bytes;
  }
  return relay_candidates(*relay, bytes);
}

ProgramCode program_of(const Context& context, const Leg& leg) {
  const Matrix matrix = matrix_of(*leg.kernel);
  return {context, *leg.kernel, matrix, routes_of(context, *leg.kernel, matrix, leg.width)};
}

Arguments product_arguments(const Relay& relay, const Product& product, bool is_relayed) {
  const int size = relay.bytes_of(product.x.access.buffer);
  const Volume extent = as_volume(product.x.shape);
  const Volume strides = as_volume(product.x.access.strides, 0);
  Arguments fields;
  fields.add_pointer("const u8", "x", is_relayed ? -1 : product.x.access.buffer, product.x.access.offset * size);
  fields.add_pointer("const u8", "w", product.w.access.buffer, product.w.access.offset * size);
  fields.add("i64", "image_bytes", strides.n * size);
  fields.add("line_bytes", to_index(strides.h * size));
  fields.add("height", to_index(extent.h));
  fields.add("width", to_index(extent.w));
  return fields;
}

/// Defines the type `Layer<index>`, and returns its fields.
Arguments layer_arguments(const Relay& relay, int index, int slices, std::string& definitions) {
  const Leg& layer = relay.layers[index];
  const Shape& shape = layer.kernel->shape;
  Arguments fields;
  std::vector<std::string> products;
  bool slides = false;
  for (const Product& product : layer.products()) {
    const bool is_relayed = length(products) == layer.relayed;
    const int64_t bytes = relay.row_bytes(product);
    const int piece = is_relayed ? relay.layers[index - 1].width * relay.bytes_of(product.x.access.buffer)
                                 : (bytes % 64 == 0 ? 16 : 8);
    products.push_back(fmt::format("RelayProduct{{{}, {}, {}, {}, {}}}", to_source(static_window(product)), bytes,
                                   product.x.access.strides.end()[-2] * relay.bytes_of(product.x.access.buffer), piece,
                                   is_relayed));
    fields.add("products[]", product_arguments(relay, product, is_relayed));
    slides |= !product.window.empty();
  }
  fields.add("grid", slides ? make_grid(as_volume(shape).h, as_volume(shape).w) : make_grid(1, 1));
  const ProgramCode program = program_of(relay.context, layer);
  fields.add(fmt::format("Program{}", index), "program", program.fields);
  definitions += fmt::format(
      "{1}{2}using Layer{0} = RelayLayer<{3}, Fields{0},\n  RelayShape{{.channels = {4}, .width = {5}, .feeds = {6}, "
      ".sends_it = {7}}},\n  {8}>;\n\n",
      index, program.definition(fmt::format("Program{}", index)), fields.definition(fmt::format("Fields{}", index)),
      type_name(relay.context.plan.dtype(layer.products()[0].x)), channels(shape) / slices, layer.width, layer.feeds,
      layer.sends_it, fmt::join(products, ",\n  "));
  return fields;
}

Launch launch_hopper_relay(Context& context, const Step& step, const Candidate& candidate) {
  const auto tile = std::any_cast<RelayTile>(candidate.tile);
  const Relay relay = Relay::of(context, step.kernels).value();  // NOLINT(bugprone-unchecked-optional-access)
  Instance instance{.name = candidate.name};
  Arguments arguments;
  std::vector<std::string> types;
  std::vector<std::string> values;
  for (const Leg& layer : relay.layers) {
    const int index = length(types);
    arguments.add(types.emplace_back(fmt::format("Layer{}", index)), fmt::format("layer{}", index),
                  layer_arguments(relay, index, tile.slices, instance.definitions));
    values.push_back(fmt::format("args.layer{}", index));
    // Never stored, but the program has a pointer to it.
    if (!layer.sends_it) context.plan.buffers[layer.kernel->stores[layer.feeds].buffer].bytes = 1;
  }
  arguments.add("slices", make_divisor(tile.slices));
  arguments.add("blocks", to_index(tile.blocks));
  arguments.add("tiles", to_index(tile.tiles));
  arguments.add("reversed", context.reversed ? 1 : 0);

  if (relay.pooling) {
    const Kernel& kernel = *relay.pooling->kernel;
    const ProgramCode program = program_of(context, *relay.pooling);
    arguments.add("Program", "program", program.fields);
    arguments.add("strips", make_grid(tile.bands, tile.strips));
    arguments.add("band_height", to_index(ceil_div(kernel.shape[1], tile.bands)));
    arguments.add("input", make_extent(step.kernels[0].shape));
    arguments.add("output", make_extent(kernel.shape));
    instance.header = "hopper_relay_pool.cuh";
    instance.definitions += program.definition("Program");
    instance.type = fmt::format("HopperRelayPool<Layer0, Arguments, {}>",
                                to_source(static_window({std::get<Pooling>(kernel.core).window})));
  } else {
    arguments.add("rows", to_index(rows(step.kernels[0].shape)));
    instance.header = "hopper_relay.cuh";
    instance.type = fmt::format("HopperRelay<Arguments, {}, {}>", tile.prefetches, fmt::join(types, ", "));
    instance.body = fmt::format("Kernel(args).run({})", fmt::join(values, ", "));
  }
  return make_launch(
      {to_index(tile.blocks * tile.slices), tile.warpgroups * 128, to_index(shared_bytes(relay, tile.slices))},
      std::move(arguments), instance);
}

double relay_time(const KernelPlan& /*plan*/, const Step& /*step*/, const Launch& launch, const Hardware& hardware) {
  return 2.4 + launch.chosen.cycles / hardware.cycles_per_microsecond;
}

}  // namespace

std::optional<Relay> Relay::of(const Context& context, std::span<const Kernel> kernels) {
  if (!is_layer(context, kernels[0])) return {};
  Relay relay{context, {{.kernel = kernels.data(), .width = width_of(context, kernels.first(1))}}};
  std::vector<BufferId> made;
  for (const Kernel& kernel : kernels.subspan(1)) {
    Leg& last = relay.layers.back();
    std::ranges::copy(writes(*last.kernel), std::back_inserter(made));
    if (count_reads(kernel, made) != 1) return {};
    if (kernels.size() == 2 && pools(context, *last.kernel, kernel)) {
      if (has_other_readers(context.plan, made[0])) return {};
      last = {.kernel = last.kernel, .width = width_of(context, kernels), .feeds = 0, .sends_it = false};
      relay.pooling = {.kernel = &kernel, .width = last.width};
      break;
    }
    if (!is_layer(context, kernel)) return {};
    Leg next{.kernel = &kernel, .width = width_of(context, {&kernel, 1})};
    const auto product = std::ranges::find_if(next.products(), [&](const Product& each) {
      return each.window.empty() && is_result_of(*last.kernel, each.x.access, each.x.shape);
    });
    if (product == next.products().end()) return {};
    next.relayed = static_cast<int>(product - next.products().begin());
    last.feeds = store_of(*last.kernel, product->x.access.buffer);
    last.sends_it = has_other_readers(context.plan, product->x.access.buffer);
    relay.layers.push_back(next);
  }
  return relay;
}

int64_t Relay::depth(const Leg& layer) const {
  int64_t bytes = 0;
  for (const Product& product : layer.products()) bytes += taps(product.window) * row_bytes(product);
  return bytes;
}

}  // namespace spotweld::cuda::relays

namespace spotweld::cuda {

constexpr Skeleton kHopperRelay{.name = "hopper_relay",
                                .only_chained = true,
                                .multiplies = wgmma_takes,
                                .accepts = relays::is_relay,
                                .candidates = relays::all_candidates,
                                .launch = relays::launch_hopper_relay,
                                .microseconds = relays::relay_time};

}  // namespace spotweld::cuda
