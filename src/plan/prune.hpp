#pragma once

#include <vector>

#include "plan/plan.hpp"

namespace spotweld {

/// Which part of a backward segment a call needs. All are external buffers.
struct Pruning {
  std::vector<BufferId> given;    ///< The seeds that the call has.
  std::vector<BufferId> missing;  ///< The other seeds.
  std::vector<BufferId> wanted;   ///< Of the gradients.
};

/// The backward segment of `plan` without what only missing seeds reach, and without what no wanted gradient needs.
/// `placed` is the same plan as an engine runs it. The result reads its saved block, and leaves that intact.
KernelPlan prune(KernelPlan plan, const KernelPlan& placed, const Pruning& pruning);

}  // namespace spotweld
