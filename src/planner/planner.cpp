#include "planner/planner.hpp"

#include <span>

#include "base/check.hpp"
#include "graph/gradient.hpp"
#include "graph/slicing.hpp"
#include "planner/passes.hpp"
#include "planner/rewrites/rewrites.hpp"

namespace spotweld {
namespace {

struct Rewrite {
  std::string_view name;
  Graph (*apply)(const Graph&, rewrites::Scope);
  bool (*needs)(const Node&) = nullptr;  ///< Without such a node, it would only copy the graph.
};

bool scales_rows(const Node& node) { return node.op == Op::Fma && node.shape.size() > 1; }
bool is_gather(const Node& node) { return node.op == Op::Gather; }
bool is_concat(const Node& node) { return node.op == Op::Concat; }
bool has_fp16(const Node& node) { return node.dtype == DType::Float16; }
bool is_calibrated(const Node& node) { return node.is_calibrated(); }
bool has_8_bits(const Node& node) { return is_quantized(node.dtype) && node.op != Op::Second; }
bool is_wgrad(const Node& node) { return node.op == Op::Wgrad; }
bool may_swap(const Node& node) { return has_8_bits(node) || (node.op == Op::Conv && node.dtype == DType::Float32); }

// These change the backward pass too, so they run before differentiation.
constexpr std::array kEarly{
    Rewrite{"fold_padding", rewrites::fold_padding, is_gather},
    Rewrite{"narrow_concats", rewrites::narrow_concats, is_concat},
    Rewrite{"pool_first", rewrites::pool_first},
    Rewrite{"narrow_norms", rewrites::narrow_norms, scales_rows},
    Rewrite{"fold_scale", rewrites::fold_scale, scales_rows},
    Rewrite{"gram", rewrites::gram},
    Rewrite{"fold_upsampling", rewrites::fold_upsampling, repeats_pixels},
    Rewrite{"share_concats", rewrites::share_concats, is_concat},
};
constexpr std::array kLate{
    Rewrite{"split_moments", rewrites::split_moments, is_concat},
    Rewrite{"view_upsampling", rewrites::view_upsampling, repeats_pixels},
    Rewrite{"compact_dgrad", rewrites::compact_dgrad},
    Rewrite{"balance_scale", rewrites::balance_scale, has_fp16},
    Rewrite{"space_to_depth", rewrites::space_to_depth},
    Rewrite{"join_products", rewrites::join_products},
    Rewrite{"quantize", rewrites::quantize, is_calibrated},
    Rewrite{"flip_wgrad", rewrites::flip_wgrad, is_wgrad},
    Rewrite{"swap_filters", rewrites::swap_filters, may_swap},
    Rewrite{"pad_channels", rewrites::pad_channels},
};

/// The partition makes this choice, which is switched like a rewrite.
constexpr std::string_view kRepeatProducts = "repeat_products";

std::optional<bool> choice_of(const PlannerOptions& options, std::string_view name) {
  const auto choice = options.rewrites.find(std::string(name));
  return choice == options.rewrites.end() ? std::nullopt : std::optional(choice->second);
}

/// Nothing if no rewrite ran.
std::optional<Graph> apply(const Graph& source, std::span<const Rewrite> list, const PlannerOptions& options) {
  std::optional<Graph> result;
  for (const Rewrite& rewrite : list) {
    const Graph& graph = result ? *result : source;
    const std::optional<bool> choice = choice_of(options, rewrite.name);
    if (choice == false || (rewrite.needs && std::ranges::none_of(graph.nodes(), rewrite.needs))) continue;
    result = rewrite.apply(graph, {.target = options.target, .forced = choice.has_value()});
  }
  return result;
}

}  // namespace

std::vector<std::string_view> rewrite_names() {
  std::vector<std::string_view> names;
  names.reserve(kEarly.size() + kLate.size() + 1);
  for (const Rewrite& rewrite : kEarly) names.push_back(rewrite.name);
  for (const Rewrite& rewrite : kLate) names.push_back(rewrite.name);
  names.push_back(kRepeatProducts);
  return names;
}

KernelPlan make_plan(const Graph& graph, const PlannerOptions& options) {
  for (const auto& [name, on] : options.rewrites) {
    check(contains(rewrite_names(), name), "planner: there is no rewrite named \"{}\"; there are {}", name,
          fmt::join(rewrite_names(), ", "));
  }
  const std::optional<Graph> early = apply(graph, kEarly, options);
  const Graph primitives = rewrites::split_reductions(rewrites::decompose(differentiate(early ? *early : graph)));
  const std::optional<Graph> late = apply(primitives, kLate, options);
  KernelPlan plan = partition(late ? *late : primitives, options.target, choice_of(options, kRepeatProducts));
  schedule(plan, options.target);
  return plan;
}

}  // namespace spotweld
