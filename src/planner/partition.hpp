#pragma once

#include "graph/graph.hpp"
#include "planner/plan.hpp"

namespace spotweld {

/// Groups a graph of primitives into kernels, one a step, and decides which values are stored.
Plan partition(const Graph& graph);

}  // namespace spotweld
