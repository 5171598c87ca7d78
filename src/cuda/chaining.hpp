#pragma once

#include "cuda/codegen/launch.hpp"

namespace spotweld::cuda {

/// Gathers kernels that feed each other into one step, where a skeleton can keep what passes between them on chip.
void chain_kernels(Context& context);

/// Gives a program a kernel of its own if it alone keeps a 16-bit convolution off the tensor cores.
void split_epilogues(Context& context);

}  // namespace spotweld::cuda
