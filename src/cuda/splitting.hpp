#pragma once

#include "cuda/codegen/launch.hpp"

namespace spotweld::cuda {

/// Gives a convolution's program a kernel of its own: if it alone keeps the convolution off the tensor cores, or if
/// blocks that share the sums are clearly faster.
void split_epilogues(Context& context);

}  // namespace spotweld::cuda
