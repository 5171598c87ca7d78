#pragma once

#include <cstdint>
#include <optional>
#include <vector>

namespace spotweld::cuda {

struct Tuning {
  /// For each step, in order over the segments, the `Launch::choice` to repeat. Each is a hash of a candidate and of
  /// the work that it did, so one that another planner or other skeletons made finds no match and is ignored.
  /// A step that has moved, as in a pruned plan, finds its own among them.
  std::vector<int> choices;
  std::int64_t workspace_limit = -1;  ///< In bytes; negative means none.
  /// Any other step takes the candidate so far down the cost model's order. By default SPOTWELD_TILE_RANK, or else 0.
  std::optional<int> position;
};

}  // namespace spotweld::cuda
