#include "cuda/splitting.hpp"

#include "cuda/skeletons/table.hpp"
#include "cuda/switches.hpp"

namespace spotweld::cuda {
namespace {

/// A first look, which spares most convolutions their cost models.
bool may_leave_chip_idle(const Context& context, const Kernel& kernel, const Product& product) {
  constexpr int64_t kDeepBytes = 1024;
  const int phases = static_window(product).phases();
  const int64_t tiles = ceil_div(rows(kernel.shape) / phases, kBox) * ceil_div(channels(kernel.shape), kBox);
  const int64_t depth = taps(product.window) * channels(product.x.shape) * size_of(context.plan.dtype(product.x));
  return phases > 8 || (tiles < context.hardware.multiprocessors && depth >= kDeepBytes);
}

double least_microseconds(const Context& context, const Skeleton& skeleton, const Kernel& kernel) {
  const Step step{{kernel}};
  Launch launch{.shape = {.blocks = context.hardware.multiprocessors}};
  launch.chosen = std::ranges::min(skeleton.candidates(context, step), {}, &Candidate::cycles);
  return skeleton.microseconds(context.plan, step, launch, context.hardware);
}

Kernel without_program(const Kernel& kernel) {
  return {.shape = kernel.shape, .core = kernel.core, .program = {.core_results = 1}, .label = kernel.label};
}

/// Into a new buffer. If that is partial, the kernel's blocks share the sums.
void store_sums(Context& context, Kernel& bare, bool partial) {
  bare.stores = {{0, length(context.plan.buffers)}};
  context.plan.buffers.push_back({.shape = bare.shape,
                                  .dtype = bare.real,
                                  .partial = partial,
                                  .bytes = elements(bare.shape) * size_of(bare.real)});
  context.layouts.push_back(partial ? PartLayout{.merge = Route::kSplitSum} : PartLayout{});
}

/// The convolution alone. Nothing if a skeleton takes it as well with its program.
std::optional<Kernel> with_whole_sums(Context& context, const Kernel& kernel) {
  const auto* convolution = std::get_if<Convolution>(&kernel.core);
  if (convolution == nullptr || skeleton_for(context, {&kernel, 1}).multiplies) return {};
  Kernel bare = without_program(kernel);
  if (is_quantized(context.plan.dtype(convolution->products[0].x)) || !skeleton_for(context, {&bare, 1}).multiplies) {
    if (kernel.reduced.begin == 0) return {};  // The portable contraction does all but reduce each image.
    bare.real = kernel.real;
  }
  store_sums(context, bare, false);
  return bare;
}

/// Likewise, for one of few tiles or many phases, which leaves most of the chip idle. Nothing unless it is faster so.
std::optional<Kernel> with_split_sums(Context& context, const Kernel& kernel) {
  if (forced_choice("SPOTWELD_SPLIT_SUMS") == false) return {};
  const auto* convolution = std::get_if<Convolution>(&kernel.core);
  if (convolution == nullptr || convolution->products.size() > 1 || context.max_parts == 1) return {};
  const Product& product = convolution->products[0];
  if (is_quantized(context.plan.dtype(product.x)) || !may_leave_chip_idle(context, kernel, product)) return {};
  const Skeleton& whole = skeleton_for(context, {&kernel, 1});
  if (&whole != &kHopperConv && &whole != &kMmaConv) return {};

  Kernel bare = without_program(kernel);
  store_sums(context, bare, true);
  constexpr double kDoubt = 1.1;
  const double finishing = 2.2 + 2 * static_cast<double>(context.plan.buffers.back().bytes) / Hardware{}.rates.bytes;
  // Without its program, a skeleton that writes no parts might take it.
  if (&skeleton_for(context, {&bare, 1}) == &kMmaConv &&
      kDoubt * (least_microseconds(context, kMmaConv, bare) + finishing) < least_microseconds(context, whole, kernel))
    return bare;
  context.plan.buffers.pop_back();
  context.layouts.pop_back();
  return {};
}

}  // namespace

void split_epilogues(Context& context) {
  for (Segment& segment : context.plan.segments) {
    for (auto step = segment.steps.begin(); step != segment.steps.end(); ++step) {
      Kernel& kernel = step->kernels[0];
      auto bare = with_whole_sums(context, kernel);
      if (!bare) bare = with_split_sums(context, kernel);
      if (!bare) continue;
      // The first load takes the register of the core's result.
      kernel.core = {};
      kernel.program.core_results = 0;
      kernel.program.loads.insert(kernel.program.loads.begin(),
                                  {.buffer = bare->stores[0].buffer, .strides = dense_strides(kernel.shape)});
      step = segment.steps.insert(step, Step{{*std::move(bare)}});
    }
  }
}

}  // namespace spotweld::cuda
