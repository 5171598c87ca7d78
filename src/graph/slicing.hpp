// What gradients and rewrites know of slices, concatenations and upsampling.
#pragma once

#include <optional>

#include "graph/graph.hpp"

namespace spotweld {

/// A view whose first element along one axis is its source's `offset`-th: a slice, or padding if that is negative.
struct Shift {
  Tensor source;
  int axis = 0;
  int64_t offset = 0;
};
std::optional<Shift> as_shift(Tensor x);

inline int concat_axis(const Node& concat) { return concat.as<Axes>()[0]; }
inline bool joins_channels(const Node& node) {
  return node.op == Op::Concat && concat_axis(node) == length(node.shape) - 1;
}

/// Whether a node repeats each pixel of its operand over a block: an upsampling, or the gradient of such a pooling.
inline bool repeats_pixels(const Node& node) {
  const auto tiles = [](const WindowAxis& w) { return w == WindowAxis{w.size, w.size}; };
  return node.op == Op::SumPoolGrad && std::ranges::all_of(node.as<Window>(), tiles);
}

/// The sum of two gradients. If both pad pieces that touch, it concatenates those, and so adds nothing.
Tensor add_gradients(Tensor a, Tensor b);

}  // namespace spotweld
