#pragma once

#include "graph/graph.hpp"

namespace spotweld {

/// Replaces each `Op::Gradient` by reverse-mode differentiation. Those with the same seeds share one sweep.
/// A graph that has any loses its calibrations.
Graph differentiate(const Graph& graph);

}  // namespace spotweld
