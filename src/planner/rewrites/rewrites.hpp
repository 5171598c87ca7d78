// Each rewrite maps a graph to one with the same outputs. They stand here in the order in which planner.cpp runs them.
#pragma once

#include "graph/graph.hpp"
#include "plan/target.hpp"

namespace spotweld::rewrites {

/// Where a rewrite may apply.
struct Scope {
  const TargetInfo& target;
  bool forced = false;  ///< Wherever it is valid, whether it pays or not.

  /// For the rewrites that exist to feed tensor cores.
  [[nodiscard]] bool covers(DType dtype, bool tf32 = false) const {
    return forced || target.uses_tensor_cores(dtype, tf32);
  }
};

// Before differentiation.

/// Makes the zeros around a convolution's input its window's padding, so that they are never stored.
Graph fold_padding(const Graph& graph, Scope scope);
/// Rounds the pieces of an fp32 concatenation, if it is only rounded to 16 bits.
Graph narrow_concats(const Graph& graph, Scope scope);
/// Takes a window's maximum before the ReLU, which then runs, and saves its mask, on far fewer pixels.
Graph pool_first(const Graph& graph, Scope scope);
/// Keeps a frozen norm's fp32 activations in 16 bits where they feed only 16-bit contractions and residual adds.
Graph narrow_norms(const Graph& graph, Scope scope);
/// Moves a frozen norm's scale into the convolution's weights, which also takes it out of the backward pass. Not in
/// fp16.
Graph fold_scale(const Graph& graph, Scope scope);
/// Turns a 1x1 convolution and the training norm behind it into the composite of graph/gram.hpp.
Graph gram(const Graph& graph, Scope scope);
/// Convolves before a nearest upsampling, which is then never stored.
Graph fold_upsampling(const Graph& graph, Scope scope);
/// Lets a concatenation reuse what it repeats: another that it extends, or a tensor whose slices it puts together.
Graph share_concats(const Graph& graph, Scope scope);

// After it.

/// Replaces composites by primitives. It cannot be switched off.
Graph decompose(const Graph& graph);
/// Makes each reduction a chain of reductions over neighbouring axes. It cannot be switched off.
Graph split_reductions(const Graph& graph);
/// Takes a concatenation's statistics piece by piece, in the kernels that compute those.
Graph split_moments(const Graph& graph, Scope scope);
/// Makes a view of a nearest upsampling, and of the gradient of an average over windows that tile the image.
Graph view_upsampling(const Graph& graph, Scope scope);
/// Computes a strided 1x1 dgrad only at the pixels that receive something; its readers see the zeros between them.
Graph compact_dgrad(const Graph& graph, Scope scope);
/// In fp16, folds a frozen norm's scale where that spares a tensor, with the weights brought into range: see `Balance`.
Graph balance_scale(const Graph& graph, Scope scope);
/// Packs blocks of pixels into channels, for a convolution that has few of them.
Graph space_to_depth(const Graph& graph, Scope scope);
/// Makes one contraction of a sum of two, so that neither is stored.
Graph join_products(const Graph& graph, Scope scope);
/// Runs the contractions whose filters have a `Calibration` in 8 bits, and keeps their inputs so in memory.
Graph quantize(const Graph& graph, Scope scope);
/// Makes a matrix product of a large weight gradient of few rows, which then has an epilogue and writes no parts.
Graph flip_wgrad(const Graph& graph, Scope scope);
/// Has a transposed term of 8 bits or TF32 read a transposed filter: wgmma wants the channels that it sums to be
/// contiguous.
Graph swap_filters(const Graph& graph, Scope scope);
/// Pads a contraction's channels to whole aligned rows.
Graph pad_channels(const Graph& graph, Scope scope);

}  // namespace spotweld::rewrites
