// The composites of a softmax, and of attention with its operands q, k and v.
#pragma once

#include <vector>

#include "graph/ops.hpp"

namespace spotweld {

Tensor decompose_softmax(Tensor y);
Tensor softmax_gradient(Tensor y, Tensor g);

Tensor decompose_attention(Tensor y);
std::vector<Tensor> attention_gradients(Tensor y, Tensor g);

}  // namespace spotweld
