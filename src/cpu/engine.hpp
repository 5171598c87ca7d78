#pragma once

#include <memory>

#include "planner/executable.hpp"

namespace spotweld::cpu {

std::unique_ptr<Executable> make_executable(Plan plan);

/// The number of threads that later calls use. Results do not depend on it.
void set_threads(int count);

}  // namespace spotweld::cpu
