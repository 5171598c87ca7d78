#include "cuda/stages.hpp"

#include "cuda/hopper.hpp"

namespace spotweld::cuda {
namespace {

/// Appends a weight gradient to `stages` if it is between their first store and a narrow tensor.
bool append(const Context& context, Step& stages, const Kernel& kernel, const Operand& wide, const Operand& narrow) {
  const Kernel& first = stages[0];
  if (first.stores.empty() || first.stores[0].buffer != wide.access.buffer || wide.access.offset != 0) return false;
  if (channels(first.shape) != channels(wide.shape) || rows(first.shape) != rows(wide.shape)) return false;
  const auto* convolution = std::get_if<Convolution>(&first.core);
  const auto type_of = [&](const Operand& operand) { return context.plan.buffers[operand.access.buffer].dtype; };
  if (convolution == nullptr || type_of(convolution->products[0].x) != type_of(narrow)) return false;
  stages.push_back(kernel);
  if (is_hopper_conv(context, stages)) return true;
  stages.pop_back();
  return false;
}

}  // namespace

void chain_stages(Context& context) {
  for (Segment& segment : context.plan.segments) {
    std::vector<int> written_at(context.plan.buffers.size(), -1);
    std::vector<Step> steps;
    for (Step& step : segment.steps) {
      int at = length(steps);
      const auto* gradient = std::get_if<WeightGradient>(&step[0].core);
      if (gradient != nullptr && gradient->window == Window{} && is_hopper_wgrad(context, step[0])) {
        const auto [older, newer] = std::minmax(gradient->x, gradient->dy, [&](const Operand& a, const Operand& b) {
          return written_at[a.access.buffer] < written_at[b.access.buffer];
        });
        const int host = written_at[newer.access.buffer];
        if (host > written_at[older.access.buffer] && append(context, steps[host], step[0], newer, older)) at = host;
      }
      for (const Kernel& kernel : step) {
        for (const BufferId id : writes(kernel)) written_at[id] = at;
      }
      if (at == length(steps)) steps.push_back(std::move(step));
    }
    segment.steps = std::move(steps);
  }
}

}  // namespace spotweld::cuda
