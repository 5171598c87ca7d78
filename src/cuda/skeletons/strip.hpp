// The host's side of kernels/strip.cuh, for the depthwise and the grouped skeletons.
#pragma once

#include "cuda/kernels/stencil.cuh"
#include "cuda/skeletons/table.hpp"

namespace spotweld::cuda {

/// A convolution's, or a weight gradient's as a forward one. Any other kernel has no groups.
Term term_of(const Kernel& kernel);

/// What a convolution and a weight gradient with groups have alike.
struct GroupedCore {
  explicit GroupedCore(const Kernel& kernel);

  const WeightGradient* gradient;  ///< Null for a convolution.
  const Operand& x;                ///< What the window slides over.
  StaticWindow window;
  Shape output;  ///< Of the convolution, or `dy`.
  int64_t groups;
  Group group;
};

/// For a thread with `width` channels: the pitch of each load and then of each store.
std::vector<int64_t> strip_pitches(const Context& context, const Kernel& kernel, int width);

/// What a thread needs.
struct Effort {
  int64_t registers = 0;
  double instructions = 0;
};
/// To run a program at so many strips of so many pixels.
Effort strip_effort(const Context& context, const Kernel& kernel, int width, int64_t strips, int64_t pixels_each);

/// Adds a program to the arguments, and returns its definition.
std::string add_program(Arguments& arguments, const Context& context, const Kernel& kernel, int width,
                        std::string_view type, std::string_view name);
/// Likewise a convolution's program, as `epilogue`, and its filter, as `w`.
std::string add_epilogue(Arguments& arguments, Context& context, const Kernel& kernel, int width, int64_t parts);

double strip_kernel_time(const KernelPlan& plan, const Step& step, const Launch& launch, const Hardware& hardware);

}  // namespace spotweld::cuda
