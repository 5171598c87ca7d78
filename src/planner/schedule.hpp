#pragma once

#include "plan/plan.hpp"

namespace spotweld {

/// Gathers small kernels into shared steps, and keeps each reader of an updated input from seeing its new value.
void schedule(KernelPlan& plan);

}  // namespace spotweld
