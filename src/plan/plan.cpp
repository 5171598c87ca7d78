#include "plan/plan.hpp"

namespace spotweld {

std::vector<bool> Program::needed_for(const std::vector<Register>& results) const {
  std::vector<bool> needed(registers());
  for (const Register result : results) needed[result] = true;
  for (int i = length(code) - 1; i >= 0; --i) {
    for (int arg = 0; needed[first_instruction() + i] && arg < arity(code[i].op); ++arg)
      needed[code[i].args[arg]] = true;
  }
  return needed;
}

std::vector<BufferId> reads(const Kernel& kernel) {
  std::vector<BufferId> buffers;
  for_each_access(kernel, [&](const Access& access) {
    if (!contains(buffers, access.buffer)) buffers.push_back(access.buffer);
  });
  return buffers;
}

std::vector<BufferId> writes(const Kernel& kernel) {
  std::vector<BufferId> buffers;
  for (const Store& store : kernel.stores) buffers.push_back(store.buffer);
  for (const Reduction& reduction : kernel.reductions) buffers.push_back(reduction.buffer);
  if (const auto* gradient = std::get_if<WeightGradient>(&kernel.core)) buffers.push_back(gradient->result);
  if (const auto* collective = std::get_if<AllGather>(&kernel.core)) buffers.push_back(collective->result);
  return buffers;
}

int count_reads(const Kernel& kernel, const std::vector<BufferId>& buffers) {
  int count = 0;
  for_each_access(kernel, [&](const Access& access) { count += contains(buffers, access.buffer) ? 1 : 0; });
  return count;
}

std::vector<BufferId> touches(const Step& step) {
  std::vector<BufferId> buffers;
  for (const Kernel& kernel : step.kernels) {
    for_each_access(kernel, [&](const Access& access) { buffers.push_back(access.buffer); });
    std::ranges::copy(writes(kernel), std::back_inserter(buffers));
  }
  std::ranges::sort(buffers);
  buffers.erase(std::unique(buffers.begin(), buffers.end()), buffers.end());
  return buffers;
}

bool has_large_images(const Shape& shape) {
  const int64_t pixels = shape.size() < 3 ? 1 : rows(shape) / shape[0];
  return pixels >= 1024 || pixels % 256 == 0;
}

bool merges_parts(const KernelPlan& plan, const Kernel& kernel) {
  return std::ranges::any_of(kernel.program.loads,
                             [&](const Access& load) { return plan.buffers[load.buffer].partial; });
}

bool is_dense(const Access& access, const Shape& shape) {
  return access.guards.empty() && access.strides == dense_strides(shape);
}

std::optional<int64_t> row_pitch(const Access& access, const Shape& shape) {
  const auto strides = reshape_strides(shape, access.strides, {rows(shape), channels(shape)});
  if (!access.guards.empty() || !strides || (channels(shape) > 1 && strides->back() != 1)) return {};
  const int64_t pitch = rows(shape) > 1 ? strides->front() : channels(shape);
  return pitch >= channels(shape) ? std::optional(pitch) : std::nullopt;
}

Access destination(const Kernel& kernel, const Store& store) {
  return {store.buffer, store.offset, store.strides.empty() ? dense_strides(kernel.shape) : store.strides};
}

}  // namespace spotweld
