#pragma once

#include <string>
#include <vector>

#include "plan/plan.hpp"

namespace spotweld {

/// What a step does, for reports.
struct StepSummary {
  std::vector<std::string> labels;
  std::vector<std::string> ops;
  int64_t bytes = 0;  ///< The least it must move: each input and each result once.
  int64_t flops = 0;  ///< Of its contraction.
};

StepSummary summarize(const KernelPlan& plan, const Step& step);

}  // namespace spotweld
