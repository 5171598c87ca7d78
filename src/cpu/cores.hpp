// Each core computes a tile of a kernel's shape, seen as a matrix of pixels and channels.
#pragma once

#include <array>
#include <functional>
#include <memory>

#include "cpu/buffers.hpp"
#include "cpu/tiling.hpp"

namespace spotweld::cpu {

/// On as many threads as `set_threads` allows.
void parallel_for(int64_t count, const std::function<void(int64_t)>& task);

/// The longest side of a core's tile, and of its operands' tiles. Together they fit in an L2 cache.
constexpr int64_t kTileSide = 256;

/// A thread's working memory. It is aligned because the order of Eigen's sums can follow their address.
template <class T>
struct alignas(64) Scratch {
  using Panel = std::array<T, kTileSide * kTileSide>;

  std::array<Panel, 2> results;  ///< The core's, each a dense tile.
  Panel left;
  Panel right;
  Panel product;

  static Scratch& of_this_thread() {
    thread_local const auto scratch = std::make_unique_for_overwrite<Scratch>();
    return *scratch;
  }
};

template <class T>
void compute(const Convolution& core, const Shape& shape, const Buffers& buffers, const Tile& tile,
             Scratch<T>& scratch);
template <class T>
void compute(const Pooling& core, const Shape& shape, const Buffers& buffers, const Tile& tile, Scratch<T>& scratch);
template <class T>
void compute(const PoolingGradient& core, const Shape& shape, const Buffers& buffers, const Tile& tile,
             Scratch<T>& scratch);
template <class T>
void compute(const Resampling& core, const Shape& shape, const Buffers& buffers, const Tile& tile, Scratch<T>& scratch);

/// A weight gradient has no program, so it is the whole kernel.
template <class T>
void run_weight_gradient(const WeightGradient& core, const Buffers& buffers);

}  // namespace spotweld::cpu
