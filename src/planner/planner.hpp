#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "graph/graph.hpp"
#include "plan/plan.hpp"
#include "plan/target.hpp"

namespace spotweld {

struct PlannerOptions {
  TargetInfo target;
  /// By name: false switches a rewrite off, and true applies it wherever it is valid, whether it pays or not.
  std::map<std::string, bool> rewrites;
};

std::vector<std::string_view> rewrite_names();

/// Rewrites, differentiates, decomposes and partitions. The engine then sizes the buffers and calls `allocate`.
KernelPlan make_plan(const Graph& graph, const PlannerOptions& options);

}  // namespace spotweld
