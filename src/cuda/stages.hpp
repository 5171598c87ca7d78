#pragma once

#include "cuda/launch.hpp"

namespace spotweld::cuda {

/// Moves a weight gradient into the step of the convolution that makes its wide operand, where that fits on chip.
void chain_stages(Context& context);

}  // namespace spotweld::cuda
