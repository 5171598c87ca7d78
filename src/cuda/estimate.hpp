#pragma once

#include "cuda/codegen/launch.hpp"

namespace spotweld::cuda {

/// About how long a step takes within a CUDA graph. Infinite for a 16-bit contraction that misses the tensor cores.
double microseconds(const KernelPlan& plan, const Step& step, const Launch& launch, const Hardware& hardware);

}  // namespace spotweld::cuda
