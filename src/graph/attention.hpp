// The composite of attention. Its operands are q, k and v.
#pragma once

#include <vector>

#include "graph/ops.hpp"

namespace spotweld {

Tensor decompose_attention(Tensor y);
/// One for each operand.
std::vector<Tensor> attention_gradients(Tensor y, Tensor g);

}  // namespace spotweld
