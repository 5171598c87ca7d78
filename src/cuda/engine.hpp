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
  /// Other streams' kernels, such as collectives, may hold multiprocessors for long. No launch then needs them all.
  bool shares_gpu = false;
};

/// What `make_executable` would need, found without compiling. It is above the limit if the plan cannot keep to that.
int64_t workspace_bytes(const Plan& plan, const Hardware& hardware, const Tuning& tuning);

/// Chooses each step's kernel. Without a device the result can be inspected but not run.
std::unique_ptr<Executable> make_executable(Plan plan, const Hardware& hardware, Device* device,
                                            const Tuning& tuning = {});

/// Each step's kernel; none for another engine's executable.
std::vector<std::pair<Source, std::shared_ptr<const Binary>>> kernels(const Executable& executable);

/// For each step, the best rank whose kernel has one of these digests, or else 0.
std::vector<int> ranks_among(const std::vector<std::uint64_t>& digests, const Plan& plan, const Hardware& hardware);

/// Times each step's candidates on memory of its own, and returns the ranks of the fastest.
std::vector<int> autotune(const Plan& plan, Device& device);

}  // namespace spotweld::cuda
