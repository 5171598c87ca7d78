// The constants are fitted to an H100's times in benchmarks/layers.py, and err on the slow side. The cost models rank
// one step's tiles, so they leave out what all of those pay alike.
#include <limits>

#include "cuda/launches.hpp"
#include "cuda/skeletons/table.hpp"
#include "plan/summary.hpp"

namespace spotweld::cuda {
namespace {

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

double convolution_time(const KernelPlan& plan, const Kernel& kernel, const Launch& launch, const Hardware& hardware) {
  const Product& product = std::get<Convolution>(kernel.core).products[0];
  // TMA is slow to fill in what lies outside a tensor, and a second wave of blocks finds nothing in the cache.
  const bool streams_few_filters =
      channels(kernel.shape) < kBox && launch.source.name.find("resident") == std::string::npos;
  const double slowdown = channels(product.x.shape) % kBox != 0            ? 1.5
                          : streams_few_filters                            ? 1.7
                          : launch.shape.blocks > hardware.multiprocessors ? 1.2
                                                                           : 1;
  // A block takes a tile's phases one by one, and looks at every tap in each.
  const StaticWindow window = static_window(product);
  const int phases = window.h.divisor * window.w.divisor;
  const int64_t tiles = ceil_div(elements(kernel.shape), int64_t{phases} * 128 * 128 * launch.shape.blocks);
  const double scan = phases == 1 ? 0 : 0.055 * static_cast<double>(phases * taps(product.window) * tiles);
  const Irregular moved(plan, kernel);
  return 2.4 + slowdown * launch.cycles / hardware.cycles_per_microsecond + scan + moved.odd / 1.3e5 +
         (moved.transposed_loads + moved.transposed_stores + moved.wide) / 2.6e5;
}

double streaming_time(const KernelPlan& plan, const Step& step) {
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

}  // namespace

double microseconds(const KernelPlan& plan, const Step& step, const Launch& launch, const Hardware& hardware) {
  if (hardware.portable) return 0;  // Whoever asks for that wants those kernels, however slow.
  const auto* convolution = std::get_if<Convolution>(&step.kernels[0].core);
  const auto* gradient = std::get_if<WeightGradient>(&step.kernels[0].core);
  if (launch.shape.cooperative) return 4.8 + static_cast<double>(summarize(plan, step).bytes) / 3e6;
  if (convolution == nullptr && gradient == nullptr) return streaming_time(plan, step);
  const Operand& x = convolution != nullptr ? convolution->products[0].x : gradient->x;
  if (!skeleton_of(step).multiplies && is_half(plan.dtype(x))) return std::numeric_limits<double>::infinity();
  if (launch.cycles == 0) return 2 + 1.5 * streaming_time(plan, step);  // It has no cost model.
  if (convolution != nullptr) return convolution_time(plan, step.kernels[0], launch, hardware);
  return 1.5 + (channels(x.shape) % kBox != 0 ? 1.35 : 1) * launch.cycles / hardware.cycles_per_microsecond;
}

}  // namespace spotweld::cuda
