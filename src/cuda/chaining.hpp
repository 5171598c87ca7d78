#pragma once

#include "cuda/codegen/launch.hpp"

namespace spotweld::cuda {

/// Gathers kernels that feed each other into one step, where a skeleton can keep what passes between them on chip.
void chain_kernels(Context& context);

}  // namespace spotweld::cuda
