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

}  // namespace

std::optional<Kernel> with_split_sums(Context& context, const Kernel& kernel) {
  if (forced_choice("SPOTWELD_SPLIT_SUMS") == false) return {};
  const auto* convolution = std::get_if<Convolution>(&kernel.core);
  if (convolution == nullptr || convolution->products.size() > 1 || context.max_parts == 1) return {};
  const Product& product = convolution->products[0];
  if (is_quantized(context.plan.dtype(product.x)) || !may_leave_chip_idle(context, kernel, product)) return {};
  const Skeleton& whole = skeleton_for(context, {&kernel, 1});
  if (&whole != &kHopperConv && &whole != &kMmaConv) return {};

  std::vector<Buffer>& buffers = context.plan.buffers;
  Kernel bare{.shape = kernel.shape, .core = kernel.core, .program = {.core_results = 1}, .label = kernel.label};
  bare.stores = {{0, length(buffers)}};
  const int64_t bytes = elements(kernel.shape) * size_of(bare.real);
  buffers.push_back({.shape = kernel.shape, .dtype = bare.real, .partial = true, .bytes = bytes});
  context.layouts.push_back({.merge = Route::kSplitSum});

  constexpr double kDoubt = 1.1;
  const double finishing = 2.2 + 2 * static_cast<double>(bytes) / Hardware{}.rates.bytes;
  // Without its program, a skeleton that writes no parts might take it.
  if (&skeleton_for(context, {&bare, 1}) == &kMmaConv &&
      kDoubt * (least_microseconds(context, kMmaConv, bare) + finishing) < least_microseconds(context, whole, kernel))
    return bare;
  buffers.pop_back();
  context.layouts.pop_back();
  return {};
}

}  // namespace spotweld::cuda
