#pragma once

#include "graph/graph.hpp"

namespace spotweld {

/// Replaces each `Op::Gradient` by reverse-mode differentiation. Those with the same seeds share one sweep.
Graph differentiate(const Graph& graph);

}  // namespace spotweld
