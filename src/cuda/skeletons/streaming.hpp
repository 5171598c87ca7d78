#pragma once

#include "cuda/skeletons/table.hpp"

namespace spotweld::cuda {

/// About how many registers a thread needs for data.
int live_values(const Kernel& kernel, int split, int width, int unroll, int sliced = 0);
/// What that may reach with two blocks on a multiprocessor, and with one.
constexpr int kRoomForTwoBlocks = 80;
constexpr int kRoomForOneBlock = 160;

/// Whether a kernel reduces each of several rows to a number.
inline bool reduces_along_rows(const Kernel& kernel) {
  return kernel.reduced.begin > 0 && kernel.reduced.end == length(kernel.shape);
}

/// Whether a thread has eight neighbouring channels, and so one byte of a packed mask.
bool streams_channel_bytes(const Context& context, const Kernel& kernel);

/// Reorders a kernel's axes so that its rows run along a transposed output, or else along a copy's transposed input.
/// A warp then moves whole sectors.
void follow_stores(const KernelPlan& plan, Kernel& kernel);

// The cores, in streaming_cores.cpp.

struct CoreCode {
  std::string name = "pointwise";
  std::string_view header = "streaming.cuh";
  std::string definitions;  ///< What the type needs.
  std::string type = "NoCore";
  Arguments fields;  ///< The type knows them as `CoreArguments`.
};

CoreCode core_code(const Context& context, const Kernel& kernel, int width);

/// Of kernels/direct.cuh, for a convolution of one product.
Arguments direct_arguments(const KernelPlan& plan, const Kernel& kernel);

/// What a thread takes at once, if the core chooses its rows.
struct Patches {
  int64_t count = 0;
  int rows_each = 0;
};
std::optional<Patches> patches_of(const Kernel& kernel);

/// The pixels that one slice of a portable weight gradient sums.
int64_t pixels_per_slice(const Context& context, const Kernel& kernel);

}  // namespace spotweld::cuda
