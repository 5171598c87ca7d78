#pragma once

#include "cuda/launch.hpp"

namespace spotweld::cuda {

/// Whether a kernel is one element without a core, which any thread can compute on the side.
bool is_single(const Plan& plan, const Kernel& kernel);

/// The stages are a reduction over the rows, the kernel that finishes it, one that applies the results to the same
/// rows, and then any single elements.
bool is_resident(const Context& context, std::span<const Kernel> stages);
Launch launch_resident(Context& context, const Step& stages);

}  // namespace spotweld::cuda
