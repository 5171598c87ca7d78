#pragma once

#include "cuda/codegen/launch.hpp"

namespace spotweld::cuda {

/// Whether a kernel is one element without a core, which any thread can compute on the side.
bool is_single(const KernelPlan& plan, const Kernel& kernel);

/// The kernels are a reduction over the rows, the kernel that finishes it, one that applies the results to the same
/// rows, and then any single elements.
bool is_cooperative(const Context& context, std::span<const Kernel> kernels);
Launch launch_cooperative(Context& context, const Step& kernels);

}  // namespace spotweld::cuda
