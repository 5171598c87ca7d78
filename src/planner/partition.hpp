#pragma once

#include "graph/graph.hpp"
#include "plan/plan.hpp"

namespace spotweld {

/// Cuts a graph of primitives into kernels, one a step, and decides which values are stored.
KernelPlan partition(const Graph& graph);

}  // namespace spotweld
