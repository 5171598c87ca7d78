// A skeleton is a hand-written template in kernels/. Its launcher has the same stem here, and defines its row.
#pragma once

#include "cuda/codegen/program.hpp"

namespace spotweld::cuda {

struct Skeleton {
  std::string_view name;
  bool only_chained = false;     ///< It takes no step as the planner made it, only the chained ones that it is offered.
  bool takes_prologues = false;  ///< It may accept kernels without a core behind its own; see prologues.cpp.
  /// Whether it has tensor cores multiply such operands without groups. Null if it never does.
  bool (*multiplies)(const Hardware&, DType operand) = nullptr;
  bool (*accepts)(const Context&, std::span<const Kernel>) = nullptr;
  /// Whether it could read and write a kernel's conditions as bits. Null for never.
  bool (*packs_masks)(const Context&, const Kernel&) = nullptr;
  /// At least one, in any order. Null if there is nothing to choose.
  std::vector<Candidate> (*candidates)(const Context&, const Step&) = nullptr;
  Launch (*launch)(Context&, const Step&, const Candidate&) = nullptr;
  /// About how long a launch takes within a CUDA graph, with what all candidates pay alike. The constants are fitted to
  /// an H100's times in benchmarks/layers.py, and err on the slow side.
  double (*microseconds)(const KernelPlan&, const Step&, const Launch&, const Hardware&) = nullptr;
};

extern const Skeleton kHopperConv, kHopperWgrad, kHopperChain, kHopperRelay, kMmaConv, kMmaWgrad, kDepthwise, kGrouped,
    kCooperative, kRowwise, kStreaming;

/// In the order of preference. The last takes any step of independent kernels.
inline constexpr std::array kSkeletons{&kHopperChain, &kHopperRelay, &kCooperative, &kRowwise,
                                       &kHopperConv,  &kHopperWgrad, &kDepthwise,   &kGrouped,
                                       &kMmaConv,     &kMmaWgrad,    &kStreaming};

/// It may change with a kernel's program, and with the masks that are packed.
inline const Skeleton& skeleton_for(const Context& context, std::span<const Kernel> independent) {
  return **std::ranges::find_if(
      kSkeletons, [&](const Skeleton* row) { return !row->only_chained && row->accepts(context, independent); });
}

inline double least_cycles(const Context& context, const Skeleton& skeleton, const Step& step) {
  return std::ranges::min(skeleton.candidates(context, step), {}, &Candidate::cycles).cycles;
}

/// The one that a step has recorded.
inline const Skeleton& skeleton_of(const Step& step) {
  return **std::ranges::find(kSkeletons, step.skeleton, &Skeleton::name);
}

}  // namespace spotweld::cuda
