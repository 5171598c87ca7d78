#pragma once

#include "cuda/skeletons/strip.hpp"

namespace spotweld::cuda {

/// A step as the depthwise skeleton sees it: a convolution, a weight gradient or both, and then any prologues.
/// With both, the core is the convolution's, but `gradient` is set too.
struct DepthwiseProblem : GroupedCore {
  DepthwiseProblem(const Context& context, std::span<const Kernel> kernels);

  const Context& context;
  const Kernel* convolution = nullptr;
  /// The operands, each as a program with one result: what the window slides over, and what a weight gradient holds.
  Kernel source;
  std::optional<Kernel> held;
  DType dtype;
  int taken = 1;  ///< How many of the kernels have found their place.
};

/// A tile, and how blocks of it cover the output.
struct DepthwiseCover : DepthwiseTile {
  Walks walks{};
  int blocks_per_multiprocessor = 1;
};

int shared_bytes(const Stencil& stencil, const DepthwiseProblem& problem, int channels, int64_t threads_across);
/// Each holds a `DepthwiseCover`. `bytes` is the least that the step must move. None if no tile has the registers.
std::vector<Candidate> depthwise_candidates(const DepthwiseProblem& problem, int64_t bytes);
bool has_depthwise_tile(const DepthwiseProblem& problem);

}  // namespace spotweld::cuda
