// A narrow convolution as one of wide pixels, for the Hopper skeletons. kernels/tiles.cuh has `Packing`.
#pragma once

#include "cuda/skeletons/table.hpp"

namespace spotweld::cuda {

/// The ways to pack a forward convolution from `x` to `y`, of 16 bits, that fill more of a box.
std::vector<Packing> packings(const Shape& x, const Shape& y, const Window& window);
Window widened(Window window, const Packing& packing);

/// The same memory, with so many pixels in one. Nothing unless they lie side by side.
std::optional<Operand> widened(Operand image, int pixels);
/// A convolution's kernel on wide pixels. If those of its result have several, they are an axis before the channels.
std::optional<Kernel> widened(Kernel kernel, const Packing& packing);

std::string to_source(const Packing& packing);
/// For a kernel's name.
std::string suffix(const Packing& packing);

}  // namespace spotweld::cuda
