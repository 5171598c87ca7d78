// The relay's candidates: what fits in shared memory and in registers, and its cost model.
#include "base/check.hpp"
#include "cuda/skeletons/hopper_relay.hpp"

namespace spotweld::cuda::relays {
namespace {

/// What a block takes of a leg, and the bytes that a pixel has of that.
struct Share {
  int64_t channels = 0;
  int64_t boxes = 0;
  int64_t depth = 0;
  int64_t gathered = 0;  ///< Of the depth, from memory.
  int64_t kept = 0;      ///< For the next layer.
  int loaded = 0;        ///< For each channel,
  int stored = 0;        ///< likewise.
  int tensors = 0;
  int columns = 0;

  Share(const Relay& relay, const Leg& leg, int slices)
      : channels(spotweld::channels(leg.kernel->shape) / slices), boxes(ceil_div(channels, kBox)) {
    const Kernel& kernel = *leg.kernel;
    if (std::holds_alternative<Convolution>(kernel.core)) {
      depth = relay.depth(leg);
      gathered = depth - (leg.relayed < 0 ? 0 : relay.row_bytes(leg.products()[leg.relayed]));
    }
    const Routes routes = routes_of(relay.context, kernel, matrix_of(kernel), leg.width);
    for (int i = 0; i < length(routes.loads); ++i) {
      const bool is_tensor = routes.loads[i] == Route::kVector;
      ++(is_tensor ? tensors : columns);
      loaded += is_tensor ? relay.bytes_of(kernel.program.loads[i].buffer) : 0;
    }
    for (int i = 0; i < length(kernel.stores); ++i) {
      const int size = relay.bytes_of(kernel.stores[i].buffer);
      kept += i == leg.feeds ? channels * size : 0;
      stored += i != leg.feeds || leg.sends_it ? size : 0;
    }
  }
};

/// The bytes of the depth that a line of a pooled convolution does not share with the last.
int64_t new_depth(const Relay& relay) {
  const WindowAxis& down = relay.layers[0].products()[0].window[0];
  return relay.depth(relay.layers[0]) / down.size * (down.dilation == 1 ? std::min(down.size, down.stride) : down.size);
}

/// A thread has an eighth of a pixel's bytes in registers: a quarter of them, for two pixels, in words.
int64_t registers(const Relay& relay, int slices) {
  constexpr int kSums = 32;
  int64_t most = 0;
  for (const Leg& layer : relay.layers) {
    const Share share(relay, layer, slices);
    const int64_t fetched = share.loaded * int64_t{kBox} * std::min<int64_t>(share.boxes, 2);
    const int64_t handed = relay.pooling ? new_depth(relay) + 128 : share.kept - share.kept / share.boxes;
    const int64_t others = 16 + 4 * share.columns + 4 * share.tensors + 4 * length(layer.kernel->stores) +
                           (arithmetic_cost(layer.kernel->program) > 2 * kLightArithmetic ? 24 : 0);
    // wgmma's operands start at the 25th register, and a lone box's program can have those of its operand.
    const int64_t besides = share.boxes > 1 || relay.pooling ? std::max<int64_t>(others, 36) : 32;
    most = std::max(most, (share.depth + fetched + handed) / 8 + kSums + besides);
  }
  return most;
}

/// The cycles for which a tile keeps each of a multiprocessor's units busy, and those for which its warpgroup waits.
struct Load {
  double products = 0;
  double arithmetic = 0;
  double cache = 0;
  double waits = 0;

  void add(const Share& share, const Program& program, double part = 1) {
    const double values = part * static_cast<double>(share.channels) / 2;  // Of a thread.
    const auto gathered = static_cast<double>(share.gathered);
    const auto boxes = static_cast<double>(share.boxes);
    const double own = boxes * static_cast<double>(share.depth);
    const double cost = arithmetic_cost(program);
    const double special = std::max(0.0, instructions(program) - 1.3 * cost);
    products += 1.5 * own;
    arithmetic += values * (0.41 * (2 + cost + 2 * share.tensors) + 5 * special) + gathered / 3 + 66 * boxes;
    cache += own / 2 + 1.1 * gathered + values * (7.2 * (share.loaded + share.stored) + share.columns);
    waits += 164 * boxes + (share.gathered > 0 ? 1330 : 0);
  }
};

/// Fitted to an H200's times for the layers of two networks, but for the memory's rate, which is an H100's.
double cycles(const Relay& relay, const RelayTile& tile, int64_t bytes) {
  Load load;
  for (const Leg& layer : relay.layers) {
    Share share(relay, layer, tile.slices);
    if (relay.pooling) share.gathered = new_depth(relay);
    load.add(share, layer.kernel->program);
  }
  int64_t lines = 1;
  if (relay.pooling) {
    const Kernel& kernel = *relay.pooling->kernel;
    load.add(Share(relay, *relay.pooling, tile.slices), kernel.program, 0.25);
    lines = 2 * ceil_div(kernel.shape[1], tile.bands) + std::get<Pooling>(kernel.core).window[0].size - 2;
  }
  const auto in_block = static_cast<double>(ceil_div(tile.tiles, tile.blocks) * lines);
  const auto in_warpgroup = static_cast<double>(ceil_div(tile.tiles, tile.blocks * tile.warpgroups) * lines);
  const double memory = static_cast<double>(bytes) / relay.context.hardware.multiprocessors / 13.5;
  const double start = 1200.0 * length(relay.layers) + static_cast<double>(shared_bytes(relay, tile.slices)) / 6;
  return start + overlapped({in_block * load.products, in_block * load.arithmetic, in_block * load.cache,
                             in_warpgroup * (load.products + load.arithmetic + load.waits), memory});
}

/// With the bands that suit it best, if it has a pooling.
Candidate cover(const Relay& relay, RelayTile tile, int64_t bytes) {
  const Shape& shape = (relay.pooling ? *relay.pooling : relay.layers[0]).kernel->shape;
  if (relay.pooling)
    tile.strips = ceil_div(shape[2], std::get<Pooling>(relay.pooling->kernel->core).window[1].size == 2 ? 8 : 7);
  Candidate best{fmt::format("relay_{}x{}{}{}", relay.layers.size(), tile.warpgroups,
                             tile.slices > 1 ? fmt::format("_sliced{}", tile.slices) : "",
                             relay.pooling ? "_pool" : "")};
  for (; tile.bands <= (relay.pooling ? shape[1] : 1); tile.bands += ceil_div(tile.bands, 4)) {
    tile.tiles = relay.pooling ? ceil_div(shape[0] * tile.bands * tile.strips, 4) : ceil_div(rows(shape), kBox);
    tile.blocks = std::min<int64_t>(tile.tiles, relay.context.hardware.multiprocessors / tile.slices);
    const double time = cycles(relay, tile, bytes);
    if (!best.tile.has_value() || time < best.cycles) best = {best.name, time, tile};
  }
  return best;
}

}  // namespace

int64_t shared_bytes(const Relay& relay, int slices) {
  int64_t bytes = 0;
  const auto add = [&](const Leg& leg) {
    const Share share(relay, leg, slices);
    bytes += round_up(share.boxes * share.depth * kBox, kBoxBytes) +
             round_up(std::max(1, share.columns + share.tensors) * share.channels * 4, 1024);
  };
  std::ranges::for_each(relay.layers, add);
  if (relay.pooling) add(*relay.pooling);
  return bytes;
}

std::vector<Candidate> relay_candidates(const Relay& relay, int64_t bytes) {
  // The code for a layer is unrolled over its boxes.
  constexpr int kMostBoxes = 8;
  // ptxas may serialize all products if a layer is one product deep, and the last of its boxes is half empty.
  const auto is_too_shallow = [&](const Leg& layer) {
    const Share share(relay, layer, 1);
    return share.depth == 32 && share.boxes > 1 && share.channels % kBox != 0;
  };
  if (std::ranges::any_of(relay.layers, is_too_shallow)) return {};

  constexpr int kMostSlices = 32;
  const int64_t boxes = ceil_div(channels(relay.layers[0].kernel->shape), kBox);
  const bool can_slice = relay.layers.size() == 1 && channels(relay.layers[0].kernel->shape) % kBox == 0;
  // Wider rows have enough loads in flight, and prefetching them only takes time.
  const bool prefetches = bytes <= 256 * rows(relay.layers[0].kernel->shape);
  std::vector<Candidate> candidates;
  for (int slices = 1; slices <= (can_slice ? std::min(kMostSlices, relay.context.hardware.multiprocessors) : 1);
       ++slices) {
    const auto is_too_wide = [&](const Leg& layer) {
      return channels(layer.kernel->shape) / slices > int64_t{relay.pooling ? 1 : kMostBoxes} * kBox;
    };
    if (boxes % slices != 0 || std::ranges::any_of(relay.layers, is_too_wide) ||
        shared_bytes(relay, slices) > relay.context.hardware.shared_bytes)
      continue;
    const int64_t needed = registers(relay, slices);
    for (const auto& [warpgroups, limit] : {std::pair(4, 128), {3, 168}, {2, 232}}) {
      if (needed > limit) continue;
      candidates.push_back(cover(relay, {.warpgroups = warpgroups, .slices = slices, .prefetches = prefetches}, bytes));
    }
  }
  return candidates;
}

}  // namespace spotweld::cuda::relays
