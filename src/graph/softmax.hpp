// The composite of a softmax.
#pragma once

#include "graph/ops.hpp"

namespace spotweld {

Tensor decompose_softmax(Tensor y);
Tensor softmax_gradient(Tensor y, Tensor g);

}  // namespace spotweld
