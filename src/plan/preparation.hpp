// Weights do not change from call to call, and so neither does what a plan computes from them alone.
#pragma once

#include "plan/plan.hpp"

namespace spotweld {

/// Takes the kernels that depend on nothing but `weights` out of a plan of one segment, and returns them as a plan to
/// run once beforehand. Both then have the same external buffers: the other inputs, the outputs, the weights, and the
/// buffers that the one leaves for the other. No kernel changes, so no result does.
KernelPlan split_preparation(KernelPlan& plan, const std::vector<BufferId>& weights);

}  // namespace spotweld
