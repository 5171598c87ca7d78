#include "cuda/skeletons/depthwise.hpp"

#include "base/check.hpp"
#include "cuda/skeletons/prologue.hpp"
#include "cuda/skeletons/traffic.hpp"

namespace spotweld::cuda {
namespace {

/// Whether a weight gradient pairs the convolution's operand with a tensor like its result, tap for tap.
bool slide_alike(const Kernel& convolution, const Kernel& other) {
  const auto* core = std::get_if<Convolution>(&convolution.core);
  const auto* gradient = std::get_if<WeightGradient>(&other.core);
  if (core == nullptr || gradient == nullptr) return false;
  const Product& product = core->products[0];
  const auto [shared, own] =
      product.transposed ? std::tie(gradient->dy, gradient->x) : std::tie(gradient->x, gradient->dy);
  return product.window == gradient->window && product.groups == gradient->groups && own.shape == convolution.shape &&
         shared.shape == product.x.shape && shared.access == product.x.access;
}

bool is_depthwise(const Context& context, std::span<const Kernel> kernels) {
  const auto in_fp32 = [](const Kernel& kernel) { return kernel.real == DType::Float32; };
  if (context.hardware.portable || term_of(kernels[0]).groups == 1 || !std::ranges::all_of(kernels, in_fp32))
    return false;
  const DepthwiseProblem problem(context, kernels);
  const auto [inputs, outputs] = problem.group;
  // A group's inputs take turns, which only a plain load with a pitch can follow.
  const bool finds_channels =
      inputs * outputs == 1 || (kernels.size() == 1 && strip_pitches(context, problem.source, 1)[0] > 0);
  // A tile of the mma skeletons has 64 filters, so they would waste more on such a group than tensor cores gain.
  constexpr int64_t kMostPairs = 128;
  const bool is_narrow = std::min(inputs, outputs) == 1 ||
                         (int64_t{inputs} * outputs <= kMostPairs && !kGrouped.accepts(context, kernels));
  return problem.taken == length(kernels) && !is_quantized(problem.dtype) && is_narrow && finds_channels &&
         has_depthwise_tile(problem);
}

Launch launch_depthwise(Context& context, const Step& step, const Candidate& candidate) {
  const DepthwiseProblem problem(context, step.kernels);
  auto tile = std::any_cast<DepthwiseCover>(candidate.tile);
  Walks& walks = tile.walks;
  walks.reversed = context.reversed ? 1 : 0;
  const Stencil stencil(problem.window, tile, problem.group);

  Arguments arguments;
  arguments.add("walks", walks);
  if (problem.window.rank == 3) arguments.add("depths", make_depths(problem.output[1], problem.source.shape[1]));
  std::string definitions = add_program(arguments, context, problem.source, tile.channels, "Source", "source");
  if (problem.convolution != nullptr)
    definitions += add_epilogue(arguments, context, *problem.convolution, tile.channels, walks.row_blocks);
  if (problem.held) {
    context.set_parts(problem.gradient->result, walks.row_blocks, Route::kSplitSum);
    arguments.add_pointer("float", "parts", problem.gradient->result);
    definitions += add_program(arguments, context, *problem.held, tile.channels, "Held", "held");
  }

  const std::string type = fmt::format(
      "Depthwise<Arguments, {},\n  Group{{.inputs = {}, .outputs = {}}},\n  DepthwiseTile{{.channels = {}, "
      ".pixels = {}, .slides = {}, .resident = {}, .whole = {}}}>",
      to_source(problem.window), problem.group.inputs, problem.group.outputs, tile.channels, tile.pixels, tile.slides,
      tile.resident, tile.whole);
  const int64_t rounds = problem.convolution != nullptr ? 1 : stencil.rounds;
  const LaunchShape shape{to_index(rounds * walks.row_blocks * walks.column_blocks.value), kDepthwiseThreads,
                          shared_bytes(stencil, problem, tile.channels, walks.threads_across.value)};
  return make_launch(shape, std::move(arguments),
                     {.name = candidate.name,
                      .header = "depthwise.cuh",
                      .definitions = definitions,
                      .type = type,
                      .blocks_per_multiprocessor = tile.blocks_per_multiprocessor});
}

}  // namespace

DepthwiseProblem::DepthwiseProblem(const Context& context, std::span<const Kernel> kernels)
    : GroupedCore(kernels[0]), context(context), dtype(context.plan.dtype(x)) {
  const auto program_of = [&](const Operand& operand) -> Kernel {
    const Kernel* prologue = prologue_of(kernels, operand);
    if (prologue == nullptr || prologue->shape != operand.shape)
      return {.shape = operand.shape, .program = {.loads = {operand.access}}, .stores = {{0}}};
    ++taken;
    return {.shape = operand.shape, .program = prologue->program, .stores = {{prologue->stores[0].value}}};
  };
  source = program_of(x);
  if (gradient != nullptr) {
    held = program_of(gradient->dy);
    return;
  }
  convolution = kernels.data();
  if (kernels.size() > 1 && slide_alike(kernels[0], kernels[1])) {
    gradient = &std::get<WeightGradient>(kernels[1].core);
    ++taken;
    held = program_of(window.transposed ? gradient->x : gradient->dy);
  }
}

constexpr Skeleton kDepthwise{
    .name = "depthwise",
    .takes_prologues = true,
    .accepts = is_depthwise,
    // A thread has too few channels to write a byte of bits.
    .packs_masks =
        [](const Context& context, const Kernel& kernel) {
          return std::ranges::none_of(kernel.stores, [&](const Store& store) {
            return context.plan.buffers[store.buffer].dtype == DType::Bool;
          });
        },
    .candidates =
        [](const Context& context, const Step& step) {
          return depthwise_candidates({context, step.kernels}, summarize(context.plan, step).bytes);
        },
    .launch = launch_depthwise,
    .microseconds = strip_kernel_time};

}  // namespace spotweld::cuda
