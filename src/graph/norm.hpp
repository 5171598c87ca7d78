// The composite of a training batch norm. Its operands are x, gain, bias, mean and variance.
#pragma once

#include <vector>

#include "graph/ops.hpp"

namespace spotweld {

/// What a norm does to a channel: `y = x * scale + shift`.
struct Affine {
  Tensor inverse_std;
  Tensor scale;
  Tensor shift;
};

Affine affine(Tensor gain, Tensor bias, Moments statistics, double eps);
/// Of a composite whose operands 1 to 4 are gain, bias, mean and variance.
Affine affine(Tensor norm);

Tensor decompose_batch_norm(Tensor norm);

struct NormSums {
  Tensor dgain;
  Tensor dbias;
};
/// What backward sums over the rows of x.
NormSums norm_sums(Tensor norm, Tensor g);
/// The gradient of x, from sums over the n rows that made the statistics. `share` is -1 / n.
Tensor norm_input_gradient(Tensor norm, Tensor g, const NormSums& sums, Tensor share);
/// One for each operand. That of x includes what flows through the statistics.
std::vector<Tensor> batch_norm_gradients(Tensor norm, Tensor g);

}  // namespace spotweld
