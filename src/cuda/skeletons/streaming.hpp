#pragma once

#include "cuda/skeletons/table.hpp"

namespace spotweld::cuda {

/// About how many registers a thread needs for data.
int live_values(const Kernel& kernel, int split, int width, int unroll);
/// What that may reach with two blocks on a multiprocessor, and with one.
constexpr int kRoomForTwoBlocks = 80;
constexpr int kRoomForOneBlock = 160;

/// Whether a thread has eight neighbouring channels, and so one byte of a packed mask.
bool streams_channel_bytes(const Context& context, const Kernel& kernel);

/// Reorders a kernel's axes so that its rows run along a transposed output, which a warp then writes in whole sectors.
void follow_stores(const KernelPlan& plan, Kernel& kernel);

}  // namespace spotweld::cuda
