// The composite of the norms that take statistics within each image. Its operands are x, gain, bias, and the mean and
// the variance of each image and channel. Those two are N,G,C/G, or N,C if each channel is a group.
#pragma once

#include <vector>

#include "graph/ops.hpp"

namespace spotweld {

Tensor decompose_group_norm(Tensor norm);
/// For x, gain and bias. That of x includes what flows through the statistics.
std::vector<Tensor> group_norm_gradients(Tensor norm, Tensor g);

}  // namespace spotweld
