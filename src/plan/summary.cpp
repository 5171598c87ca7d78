#include "plan/summary.hpp"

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
  const auto along = [](const WindowAxis& w) {
    return std::min(1.0, static_cast<double>(w.size) / static_cast<double>(w.stride));
  };
  return along(window[0]) * along(window[1]);
}

/// `shares` gets the part of a buffer that the kernel reads, where that is not all.
void add_kernel(StepSummary& summary, std::map<BufferId, double>& shares, const Kernel& kernel) {
  if (const auto* convolution = std::get_if<Convolution>(&kernel.core)) {
    for (const Product& product : convolution->products) {
      summary.ops.emplace_back(product.transposed ? "dgrad" : "conv");
      const int64_t pixels = rows(product.transposed ? product.x.shape : kernel.shape);
      summary.flops += 2 * pixels * elements(product.w.shape) / product.batches;
      if (!product.transposed) shares[product.x.access.buffer] = coverage(product.window);
    }
  } else if (const auto* weights = std::get_if<WeightGradient>(&kernel.core)) {
    summary.ops.emplace_back(name(Op::Wgrad));
    summary.flops += 2 * rows(weights->dy.shape) * elements(kernel.shape);
    shares[weights->x.access.buffer] = coverage(weights->window);
  } else if (const auto* pooling = std::get_if<Pooling>(&kernel.core)) {
    add_ops(summary.ops, pooling->prologue);
    summary.ops.emplace_back(name(pooling->maximum ? Op::MaxPool : Op::SumPool));
  } else if (const auto* gradient = std::get_if<PoolingGradient>(&kernel.core)) {
    summary.ops.emplace_back(name(gradient->argmax ? Op::MaxPoolGrad : Op::SumPoolGrad));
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
  std::map<BufferId, double> shares;
  for (const Kernel& kernel : step.kernels) add_kernel(summary, shares, kernel);
  for (const BufferId id : touches(step)) {
    const Buffer& buffer = plan.buffers[id];
    // Partial results are the engine's overhead, not part of the floor.
    const int64_t bytes = std::min(buffer.bytes, elements(buffer.shape) * size_of(buffer.dtype));
    summary.bytes += static_cast<int64_t>(static_cast<double>(bytes) * shares.try_emplace(id, 1).first->second);
  }
  if (summary.ops.empty()) summary.ops.emplace_back(name(Op::Copy));
  return summary;
}

}  // namespace spotweld
