// The derivatives of the primitives: from a node y and its gradient g, to those of its operands.
#pragma once

#include <vector>

#include "graph/graph.hpp"

namespace spotweld {

/// One for each operand; null where none flows.
using Gradients = std::vector<Tensor>;

/// Each has the shape of y: the broadcast is still to be undone.
Gradients pointwise_gradients(Tensor y, Tensor g);
Gradients contraction_gradients(Tensor y, Tensor g);
Gradients concat_gradients(Tensor y, Tensor g);
Tensor reduction_gradient(Tensor y, Tensor g);
Tensor pooling_gradient(Tensor y, Tensor g);
Tensor resampling_gradient(Tensor y, Tensor g);

}  // namespace spotweld
