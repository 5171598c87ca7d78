#pragma once

#include "cuda/codegen/launch.hpp"
#include "cuda/tuning.hpp"

namespace spotweld::cuda {

/// A plan with its buffers placed, and a launch for each of its steps, in order over the segments.
/// An all-gather's has only a name: no binary, and no function.
struct Selection {
  KernelPlan plan;
  std::vector<Launch> launches;
  std::vector<std::shared_ptr<const Binary>> binaries;
  std::vector<Function> functions;  ///< Empty without a device.

  [[nodiscard]] int64_t workspace_bytes() const {
    return std::ranges::max_element(plan.segments, {}, &Segment::workspace_bytes)->workspace_bytes;
  }

  /// Needs a `Device::Scope`.
  Call bind(int index, const Memory& memory) {
    return {functions[index], launches[index].shape, launches[index].arguments.bind(plan, memory)};
  }
};

/// Chooses each step's skeleton and tile.
Selection select_launches(const KernelPlan& plan, const Hardware& hardware, const Tuning& tuning);

/// Compiles the kernels of all, side by side, and loads them if there is a device.
void build(std::span<Selection> all, const Hardware& hardware, Device* device);

}  // namespace spotweld::cuda
