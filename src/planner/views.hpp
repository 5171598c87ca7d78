// Reading and writing through views, so that they move no data.
#pragma once

#include "plan/plan.hpp"

namespace spotweld {

/// The access to a gather, from the unguarded one to its source of shape `extents`.
Access compose(const Access& source, const Shape& extents, const Node& gather);

/// Whether a view reads anything outside its source.
bool adds_zeros(const Node& view, const Shape& extents);

struct Origin {
  NodeId value = 0;
  Strides strides;  ///< Where the output wants its elements; empty if dense.
};

/// The value behind an output's reshapes and transposes: the kernel that computes it can write the output.
Origin see_through(const Graph& graph, const Output& output);

}  // namespace spotweld
