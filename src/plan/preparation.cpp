#include "plan/preparation.hpp"

#include <numeric>

namespace spotweld {
namespace {

/// In the order of the buffers' new numbers.
enum class Role : std::uint8_t { Argument, Weight, Prepared, Internal };

/// Which buffers and kernels belong to a call.
class Variation {
 public:
  Variation(const KernelPlan& plan, const std::vector<BufferId>& weights) : varies_(plan.buffers.size()) {
    std::fill_n(varies_.begin(), plan.externals, true);
    for (const BufferId id : weights) varies_[id] = false;
    // A call's kernel may claim an earlier one: another writer of its concatenation, or the writer of its parts.
    for (bool has_grown = true; has_grown;) {
      has_grown = false;
      for_each_kernel(plan, [&](const Kernel& kernel) {
        if (!varies(kernel)) return;
        std::vector<BufferId> claimed = writes(kernel);
        for (const BufferId id : reads(kernel)) {
          if (plan.buffers[id].partial) claimed.push_back(id);
        }
        for (const BufferId id : claimed) {
          has_grown |= !varies_[id];
          varies_[id] = true;
        }
      });
    }
  }

  [[nodiscard]] bool varies(BufferId id) const { return varies_[id]; }

  [[nodiscard]] bool varies(const Kernel& kernel) const {
    const auto* pooling = std::get_if<Pooling>(&kernel.core);
    const auto is_varying = [&](BufferId id) { return varies(id); };
    return !kernel.program.scalars.empty() || (pooling != nullptr && !pooling->prologue.scalars.empty()) ||
           std::holds_alternative<AllGather>(kernel.core) || std::ranges::any_of(reads(kernel), is_varying) ||
           std::ranges::any_of(writes(kernel), is_varying);
  }

 private:
  std::vector<bool> varies_;
};

void keep_kernels(KernelPlan& plan, const Variation& variation, bool varying) {
  std::vector<Step>& steps = plan.segments[0].steps;
  for (Step& step : steps)
    std::erase_if(step.kernels, [&](const Kernel& kernel) { return variation.varies(kernel) != varying; });
  std::erase_if(steps, [](const Step& step) { return step.kernels.empty(); });
}

void sort_buffers(KernelPlan& plan, const std::vector<Role>& roles) {
  std::vector<BufferId> order(roles.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](BufferId id) { return roles[id]; });
  std::vector<BufferId> renamed(roles.size());
  std::vector<Buffer> buffers;
  for (const BufferId id : order) {
    renamed[id] = length(buffers);
    buffers.push_back(std::move(plan.buffers[id]));
  }
  plan.buffers = std::move(buffers);
  plan.inputs -= static_cast<int>(std::ranges::count(roles, Role::Weight));
  plan.externals += static_cast<int>(std::ranges::count(roles, Role::Prepared));

  const auto rename = [&](BufferId& id) { id = renamed[id]; };
  for_each_kernel(plan, [&](Kernel& kernel) {
    for_each_access(kernel, [&](Access& access) { rename(access.buffer); });
    for (Store& store : kernel.stores) rename(store.buffer);
    for (Reduction& reduction : kernel.reductions) rename(reduction.buffer);
    if (auto* gradient = std::get_if<WeightGradient>(&kernel.core)) rename(gradient->result);
    if (auto* collective = std::get_if<AllGather>(&kernel.core)) rename(collective->result);
  });
}

}  // namespace

KernelPlan split_preparation(KernelPlan& plan, const std::vector<BufferId>& weights) {
  const Variation variation(plan, weights);
  std::vector<Role> roles(plan.externals, Role::Argument);
  roles.resize(plan.buffers.size(), Role::Internal);
  for (const BufferId id : weights) roles[id] = Role::Weight;
  for_each_kernel(plan, [&](const Kernel& kernel) {
    if (!variation.varies(kernel)) return;
    for (const BufferId id : reads(kernel)) {
      if (roles[id] != Role::Internal || variation.varies(id)) continue;
      roles[id] = Role::Prepared;
      Buffer& buffer = plan.buffers[id];
      buffer.name = "a prepared weight";
      buffer.strides = dense_strides(buffer.shape);
      buffer.place = Place::External;
    }
  });

  KernelPlan preparation = plan;
  preparation.scalars.clear();
  keep_kernels(preparation, variation, false);
  keep_kernels(plan, variation, true);
  sort_buffers(preparation, roles);
  sort_buffers(plan, roles);
  return preparation;
}

}  // namespace spotweld
