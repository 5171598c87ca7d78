#pragma once

#include <memory>

#include "plan/executable.hpp"

namespace spotweld::cpu {

std::unique_ptr<Executable> make_executable(KernelPlan plan);

/// The number of threads that later calls use. Results do not depend on it.
void set_threads(int count);

}  // namespace spotweld::cpu
