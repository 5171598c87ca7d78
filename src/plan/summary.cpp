#include "plan/summary.hpp"

#include <cmath>
#include <map>

namespace spotweld {
namespace {

void add_once(std::vector<std::string>& list, std::string_view item) {
  if (!item.empty() && !contains(list, item)) list.emplace_back(item);
}

void add_ops(std::vector<std::string>& ops, const Program& program) {
  for (const Instruction& instruction : program.code) {
    if (instruction.op != Op::Copy && instruction.op != Op::Cast) add_once(ops, name(instruction.op));
  }
}

/// The share of its input that a window reads.
double coverage(const Window& window) {
  double share = 1;
  for (const WindowAxis& w : window)
    share *= std::min(1.0, static_cast<double>(w.size) / static_cast<double>(w.stride));
  return share;
}

/// The elements that a step moves of each buffer. An access that comes again finds them in the cache.
class Traffic {
 public:
  void add(const Access& access, const Shape& shape, double share = 1) {
    auto& [seen, count] = buffers_[access.buffer];
    if (contains(seen, access)) return;
    seen.push_back(access);
    for (int axis = 0; axis < length(shape); ++axis)
      share *= access.strides[axis] == 0 ? 1 : static_cast<double>(shape[axis]);
    for (const Guard& guard : access.guards) {
      const auto& steps = guard.coordinate.steps;
      const auto driver = std::ranges::find_if(steps, std::identity{}) - steps.begin();
      share *= static_cast<double>(driver == length(steps) ? 1 : std::min(guard.extent, shape[driver]));
    }
    count += share;
  }
  void add(const Operand& operand, double share = 1) { add(operand.access, operand.shape, share); }

  [[nodiscard]] int64_t bytes(BufferId id, const Buffer& buffer) const {
    const auto all = static_cast<double>(elements(buffer.shape));
    const double share = buffers_.contains(id) && !buffer.partial ? std::min(1.0, buffers_.at(id).second / all) : 1;
    // Partial results are the engine's overhead, not part of the floor.
    return std::llround(share * std::min(static_cast<double>(buffer.bytes), all * size_of(buffer.dtype)));
  }

 private:
  std::map<BufferId, std::pair<std::vector<Access>, double>> buffers_;
};

void add_kernel(StepSummary& summary, Traffic& traffic, const Kernel& kernel) {
  for (const Access& load : kernel.program.loads) traffic.add(load, kernel.shape);
  for (const Store& store : kernel.stores) traffic.add(destination(kernel, store), kernel.shape);
  if (const auto* convolution = std::get_if<Convolution>(&kernel.core)) {
    for (const Product& product : convolution->products) {
      summary.ops.emplace_back(product.transposed ? "dgrad" : "conv");
      const int64_t pixels = rows(product.transposed ? product.x.shape : kernel.shape);
      summary.flops += 2 * pixels * elements(product.w.shape) / product.batches;
      traffic.add(product.x, product.transposed ? 1 : coverage(product.window));
      traffic.add(product.w);
    }
  } else if (const auto* weights = std::get_if<WeightGradient>(&kernel.core)) {
    summary.ops.emplace_back(name(Op::Wgrad));
    summary.flops += 2 * rows(weights->dy.shape) * elements(kernel.shape);
    traffic.add(weights->x, coverage(weights->window));
    traffic.add(weights->dy);
  } else if (const auto* pooling = std::get_if<Pooling>(&kernel.core)) {
    for (const Access& load : pooling->prologue.loads) traffic.add(load, pooling->input);
    add_ops(summary.ops, pooling->prologue);
    summary.ops.emplace_back(name(pooling->maximum ? Op::MaxPool : Op::SumPool));
  } else if (const auto* gradient = std::get_if<PoolingGradient>(&kernel.core)) {
    summary.ops.emplace_back(name(gradient->argmax ? Op::MaxPoolGrad : Op::SumPoolGrad));
  } else if (const auto* resampling = std::get_if<Resampling>(&kernel.core)) {
    summary.ops.emplace_back(resampling->transposed ? "resample_grad" : "resample");
    traffic.add(resampling->x);
  } else if (std::holds_alternative<AllGather>(kernel.core)) {
    summary.ops.emplace_back(name(Op::AllGather));
  }
  add_ops(summary.ops, kernel.program);
  for (const Reduction& reduction : kernel.reductions) add_once(summary.ops, name(reduction.op));
  add_once(summary.labels, kernel.label);
}

}  // namespace

StepSummary summarize(const KernelPlan& plan, const Step& step) {
  StepSummary summary;
  Traffic traffic;
  for (const Kernel& kernel : step.kernels) add_kernel(summary, traffic, kernel);
  for (const BufferId id : touches(step)) summary.bytes += traffic.bytes(id, plan.buffers[id]);
  if (summary.ops.empty()) summary.ops.emplace_back(name(Op::Copy));
  return summary;
}

}  // namespace spotweld
