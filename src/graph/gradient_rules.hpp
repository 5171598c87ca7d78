// The derivatives of the primitives: from a node y and its gradient g, to those of its operands.
#pragma once

#include <vector>

#include "graph/graph.hpp"

namespace spotweld {

/// One for each operand; null where none flows.
using Gradients = std::vector<Tensor>;

/// Undoes a broadcast.
Tensor sum_to(Tensor g, const Shape& shape);

/// Each has the shape of y: the broadcast is still to be undone.
Gradients pointwise_gradients(Tensor y, Tensor g);
Gradients contraction_gradients(Tensor y, Tensor g);
Gradients concat_gradients(Tensor y, Tensor g);
Tensor reduction_gradient(Tensor y, Tensor g);
/// From that of the second result of `mean`.
Tensor variance_gradient(Tensor mean, Tensor g);
Tensor pooling_gradient(Tensor y, Tensor g);
Tensor resampling_gradient(Tensor y, Tensor g);

}  // namespace spotweld
