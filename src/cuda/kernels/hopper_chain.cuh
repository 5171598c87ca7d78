// A chain of narrow matrix products, such as an MLP's layers. All their weights stay in shared memory, and each
// warpgroup takes 64 rows through every layer by itself: a layer's output is the next one's operand where it lies.
// So there are no roles and no rings; while one warpgroup waits, the others work.
#pragma once

#include "epilogue.cuh"
#include "wgmma.cuh"

namespace spotweld::cuda {

template <class Arguments, LayerShape kShapeOfLayer>
struct Layer : Arguments {
  static constexpr LayerShape kShape = kShapeOfLayer;
  static constexpr int kWeightTiles = kShape.chunks * kShape.boxes;
};

/// A warpgroup's tiles. A layer overwrites the outputs of the one before.
template <ChainTile kTile>
struct ChainTiles {
  SwizzledTile<kBox> x[kTile.chunks];
  SwizzledTile<kBox> outputs[kTile.stores][kChainBoxes];
  u16 masks[at_least_one(kTile.masks)][kChainBoxes][kBox][4];
};

/// One box of those, as the slot of an `Epilogue`.
template <class Arguments, class Tiles>
struct ChainSlot {
  using Program = decltype(Arguments::program);
  using In = Slotted<typename Program::Loads>;
  using Out = Slotted<typename Program::Stores>;
  static constexpr Columns kColumns{};
  static constexpr bool kAreUsed = false;  // Nobody moves it, so there is nothing to wait for.
  static_assert(In::kTiles + In::kMasks + Program::Reductions::kSize == 0);

  const Arguments& args;
  Tiles& tiles;
  int channel;

  template <class Side, int I>
  SwizzledTile<kBox>& tile(u32 /*use*/ = 0) const {
    return tiles.outputs[Side::template kTileIndex<I>][channel / kBox];
  }
  template <class Side, int I>
  auto& mask(u32 /*use*/ = 0) const {
    return tiles.masks[Side::template kMaskIndex<I>][channel / kBox];
  }
};

template <class T, ChainTile kTile, class... Layers>
class HopperChain {
  using Tiles = ChainTiles<kTile>;

 public:
  struct Shared {
    SwizzledTile<kBox> weights[(Layers::kWeightTiles + ...)];
    Tiles tiles[kTile.warpgroups];
    Barrier weights_landed;
    Barrier x_landed[kTile.warpgroups];
  };

  HopperChain(const TensorMap& x, int rows, int reversed)
      : x_(x), shared_(shared_as<Shared>()), rows_(rows), reversed_(reversed), warpgroup_(warp_index() / 4) {}

  __forceinline__ void run(const Layers&... layers) const {
    if (threadIdx.x == 0) {
      shared_.weights_landed.init(1);
      for (Barrier& barrier : shared_.x_landed) barrier.init(1);
      fence_async_proxy();
    }
    __syncthreads();
    await_previous_kernel();

    const int first_turn = blockIdx.x + warpgroup_ * gridDim.x;
    load_x(first_turn);
    if (threadIdx.x == 0) {
      shared_.weights_landed.expect(sizeof(shared_.weights));
      const SwizzledTile<kBox>* weights = shared_.weights;
      ((load_weights(layers, weights), weights += Layers::kWeightTiles), ...);
    }
    shared_.weights_landed.wait(0);

    u32 parity = 0;
#pragma unroll 1
    for (int turn = first_turn; turn < turns(); turn += kTile.warpgroups * gridDim.x, parity ^= 1) {
      shared_.x_landed[warpgroup_].wait(parity);
      const SwizzledTile<kBox>* weights = shared_.weights;
      const SwizzledTile<kBox>* input = tiles().x;
      ((input = run_layer(layers, weights, input, turn), weights += Layers::kWeightTiles), ...);
    }
    if (leads()) await_stores();
  }

 private:
  static bool leads() { return threadIdx.x % kWarpgroup == 0; }
  [[nodiscard]] Tiles& tiles() const { return shared_.tiles[warpgroup_]; }
  [[nodiscard]] int turns() const { return (rows_ + kBox - 1) / kBox; }
  [[nodiscard]] int first_row(int turn) const { return (reversed_ ? turns() - 1 - turn : turn) * kBox; }
  void sync_warpgroup() const { sync_named(1 + warpgroup_, kWarpgroup); }

  void load_x(int turn) const {
    if (!leads() || turn >= turns()) return;
    Barrier& landed = shared_.x_landed[warpgroup_];
    landed.expect(sizeof(Tiles::x));
#pragma unroll
    for (int chunk = 0; chunk < sizeof(Tiles::x) / kBoxBytes; ++chunk) {
      x_.load(tiles().x[chunk].address(), landed, chunk * kBox, first_row(turn));
    }
  }

  template <class Layer>
  void load_weights(const Layer& layer, const SwizzledTile<kBox>* to) const {
    constexpr bool kTransposed = Layer::kShape.transposed;
#pragma unroll
    for (int tile = 0; tile < Layer::kWeightTiles; ++tile) {
      const int in = tile % Layer::kShape.chunks * kBox;
      const int out = tile / Layer::kShape.chunks * kBox;
      layer.w.load(to[tile].address(), shared_.weights_landed, kTransposed ? out : in, 0, kTransposed ? in : out);
    }
  }

  /// Returns the next layer's input.
  template <class Layer>
  __forceinline__ const SwizzledTile<kBox>* run_layer(const Layer& layer, const SwizzledTile<kBox>* weights,
                                                      const SwizzledTile<kBox>* input, int turn) const {
    using Slot = ChainSlot<decltype(layer.epilogue), Tiles>;
    constexpr LayerShape kShape = Layer::kShape;
    Accumulator<T, kBox> sums[kShape.boxes];
#pragma unroll
    for (auto& box : sums) box.clear();
#pragma unroll
    for (int tile = 0; tile < Layer::kWeightTiles; ++tile) {
      const int chunk = tile % kShape.chunks;
      sums[tile / kShape.chunks].template multiply<kShape.transposed, false>(weights[tile].address(),
                                                                             input[chunk].address(), chunk > 0);
    }
    // An epilogue loads its per-channel values as it is made, which the products hide.
    const Slot slots[kChainBoxes] = {{layer.epilogue, tiles(), 0}, {layer.epilogue, tiles(), kBox}};
    Epilogue<Slot> epilogues[kChainBoxes] = {Epilogue(slots[0]), Epilogue(slots[1])};
#pragma unroll
    for (auto& box : sums) box.await_all();
    if (leads()) await_stores_read<0>();
    sync_warpgroup();
    if (weights == shared_.weights) load_x(turn + kTile.warpgroups * gridDim.x);

    const ChunkRows chunk = ChunkRows::dense(first_row(turn), rows_);
    unrolled<kShape.boxes>([&]<int B>() { epilogues[B].compute(sums[B].d, chunk); });
    constexpr int kFed = kShape.feeds < 0 ? 0 : kShape.feeds;
    if constexpr (kShape.feeds >= 0) epilogues[kShape.boxes - 1].template clear_spare_channels<kFed>();
    fence_async_proxy();
    sync_warpgroup();
    unrolled<kShape.boxes>([&]<int B>() { send<kShape>(slots[B], chunk.first); });
    if (leads()) commit_stores();
    return &slots[0].template tile<typename Slot::Out, kFed>();
  }

  template <LayerShape kShape, class Slot>
  __forceinline__ void send(const Slot& slot, int first_row) const {
    using Out = typename Slot::Out;
    unrolled<Slot::Program::Stores::kSize>([&]<int I>() {
      using Store = typename Slot::Program::Stores::template At<I>;
      if constexpr (Store::kIsBit) {
        const int row = threadIdx.x % kWarpgroup;
        if (row >= kBox || first_row + row >= rows_) return;
        Bit* to = store_pointer<I>(slot.args.program) + Bit::byte_offset(first_row + row, slot.channel, rows_);
        *reinterpret_cast<u64*>(to) = *reinterpret_cast<const u64*>(slot.template mask<Out, I>()[row]);
      } else if constexpr (Store::kRoute == Route::kTile && (I != kShape.feeds || kShape.sends_it)) {
        const TensorMap& map = slot.args.stores[Out::template kMapIndex<I>];
        if (leads()) map.store(slot.template tile<Out, I>().address(), slot.channel, first_row);
      }
    });
  }

  const TensorMap& x_;
  Shared& shared_;
  int rows_;
  int reversed_;
  int warpgroup_;
};

}  // namespace spotweld::cuda
