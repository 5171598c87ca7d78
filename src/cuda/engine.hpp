#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "cuda/device.hpp"
#include "planner/executable.hpp"

namespace spotweld::cuda {

struct Tuning {
  /// For each step, in order over the segments, which of the cost model's candidates to use. A step without one takes
  /// SPOTWELD_TILE_RANK, or else the first.
  std::vector<int> ranks;
  int64_t workspace_limit = -1;  ///< In bytes; negative means none.
};

/// What `make_executable` would need, found without compiling. It is above the limit if the plan cannot keep to that.
int64_t workspace_bytes(const Plan& plan, const Hardware& hardware, const Tuning& tuning);

/// Chooses and compiles each step's kernel. Without a device the result can be inspected but not run.
std::unique_ptr<Executable> make_executable(const Plan& plan, const Hardware& hardware, Device* device,
                                            const Tuning& tuning = {});

/// Each step's kernel, of an executable that this engine made.
std::vector<std::pair<Source, std::shared_ptr<const Binary>>> kernels(const Executable& executable);

/// Times each step's candidates on memory of its own, and returns the ranks of the fastest.
std::vector<int> autotune(const Plan& plan, Device& device);

}  // namespace spotweld::cuda
