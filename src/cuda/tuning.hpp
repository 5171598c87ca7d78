#pragma once

#include <cstdint>
#include <vector>

namespace spotweld::cuda {

struct Tuning {
  /// For each step, in order over the segments, which of the cost model's candidates to use. A step without one takes
  /// SPOTWELD_TILE_RANK, or else the first.
  std::vector<int> choices;
  std::int64_t workspace_limit = -1;  ///< In bytes; negative means none.
  /// Other streams' kernels, such as collectives, may hold multiprocessors for long. No launch then needs them all.
  bool shares_gpu = false;
};

}  // namespace spotweld::cuda
