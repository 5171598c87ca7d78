#pragma once

#include "planner/plan.hpp"

namespace spotweld {

/// Gathers small kernels into shared steps, and keeps each reader of an updated input from seeing its new value.
void schedule(Plan& plan);

}  // namespace spotweld
