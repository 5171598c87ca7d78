#pragma once

#include <memory>

#include "cuda/device.hpp"
#include "planner/executable.hpp"

namespace spotweld::cuda {

/// Chooses and compiles each step's kernel. Without a device the result can be inspected but not run.
std::unique_ptr<Executable> make_executable(Plan plan, const Hardware& hardware, Device* device);

}  // namespace spotweld::cuda
