// The composite of a matrix product and the training norm behind it: `batch_norm(a @ w.T)`. Its statistics and
// gradients come from the narrow `a`, so the wide product is never stored. docs/gram.md derives the algebra.
// Its operands are a, gain, bias, mean, variance and w; and a constant, if the product may be in TF32.
#pragma once

#include <vector>

#include "graph/ops.hpp"

namespace spotweld {

/// The moments of `conv(a, w)`.
Moments gram_moments(Tensor a, Tensor w, bool tf32);
Tensor gram_norm(Tensor a, Tensor w, Tensor gain, Tensor bias, double eps, bool tf32);

/// The norm as the product's epilogue.
Tensor decompose_gram_norm(Tensor norm);
/// The sum of two, each folded into its weights, so that their products share an accumulator.
Tensor add_gram_norms(Tensor first, Tensor second, DType dtype);
/// One for each operand.
std::vector<Tensor> gram_norm_gradients(Tensor norm, Tensor g);

}  // namespace spotweld
