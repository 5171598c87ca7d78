// The time that a step's traffic with memory takes, from which the skeletons make their estimates.
#pragma once

#include "cuda/codegen/program.hpp"
#include "plan/summary.hpp"

namespace spotweld::cuda {

/// How many elements a kernel moves in other ways than whole 16-bit vectors.
struct Irregular {
  double transposed_loads = 0;
  double transposed_stores = 0;
  double odd = 0;   ///< Their rows are not whole vectors.
  double wide = 0;  ///< They have more than 16 bits.

  Irregular(const KernelPlan& plan, const Kernel& kernel) {
    const int64_t count = elements(kernel.shape);
    const auto add = [&](BufferId id, const Strides& strides, double& transposed) {
      if (elements(plan.buffers[id].shape) * kVectorWidth < count) return;
      if (!strides.empty() && channels(kernel.shape) > 1 && strides.back() != 1) {
        transposed += static_cast<double>(count);
      } else if (channels(kernel.shape) % kVectorWidth != 0) {
        odd += static_cast<double>(count);
      } else if (size_of(plan.buffers[id].dtype) > 2) {
        wide += static_cast<double>(count);
      }
    };
    for (const Access& load : kernel.program.loads) add(load.buffer, load.strides, transposed_loads);
    for (const Store& store : kernel.stores) add(store.buffer, store.strides, transposed_stores);
  }
};

inline double streaming_time(const KernelPlan& plan, const Step& step) {
  const StepSummary summary = summarize(plan, step);
  double time = 1 + static_cast<double>(summary.bytes) / 3.2e6;
  for (const BufferId id : touches(step)) {
    if (plan.buffers[id].partial) time += static_cast<double>(plan.buffers[id].bytes) / 8e6;
  }
  for (const Kernel& kernel : step.kernels) {
    const Irregular moved(plan, kernel);
    time += moved.transposed_loads / 2.8e6 + moved.transposed_stores / 4.3e5;
  }
  return time;
}

/// Of contractions that have no cost model.
inline double contraction_time(const KernelPlan& plan, const Step& step) {
  return 2 + 1.5 * streaming_time(plan, step);
}

/// A resampling may also be bound by its instructions, or by the loads that each thread waits for in turn.
inline double resampling_time(const KernelPlan& plan, const Step& step) {
  constexpr double kInstructionsPerMicrosecond = 2e7;
  const Kernel& kernel = step.kernels[0];
  const auto& core = std::get<Resampling>(kernel.core);
  const double taps = core.taps(0) * core.taps(1);
  const int width = channels(kernel.shape) % kVectorWidth == 0 ? kVectorWidth : 1;
  const double instructions = static_cast<double>(elements(kernel.shape)) / width * (40 + taps * (4 + 3 * width));
  return std::max({streaming_time(plan, step), 1 + instructions / kInstructionsPerMicrosecond, 1 + taps / 16});
}

}  // namespace spotweld::cuda
