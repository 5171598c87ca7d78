#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "cuda/jit/source.hpp"
#include "cuda/runtime/device.hpp"
#include "cuda/tuning.hpp"
#include "plan/executable.hpp"

namespace spotweld::cuda {

TargetInfo target_info(const Hardware& hardware);

/// Chooses each step's kernel. Without a device the result can be inspected but not run. Its workspace is above the
/// limit if the plan cannot keep to that.
std::unique_ptr<Executable> make_executable(KernelPlan plan, const Hardware& hardware, Device* device,
                                            const Tuning& tuning = {});

/// Each step's kernel; none for another engine's executable.
std::vector<std::pair<Source, std::shared_ptr<const Binary>>> kernels(const Executable& executable);

/// For each step, the choice of its best candidate whose kernel has one of these digests, or else 0.
std::vector<int> choices_among(const std::vector<std::uint64_t>& digests, const KernelPlan& plan,
                               const Hardware& hardware);

/// Times each step's candidates on memory of its own, and returns the choices of the fastest.
std::vector<int> autotune(const KernelPlan& plan, const Hardware& hardware, Device& device);

}  // namespace spotweld::cuda
