// Prologues, as the skeletons see them. They follow the kernels of their step that have a core.
#pragma once

#include "cuda/codegen/program.hpp"

namespace spotweld::cuda {

/// The kernels before a step's prologues.
std::span<const Kernel> cores_of(std::span<const Kernel> kernels);

/// The prologue whose result is all of an operand, row for row. Null if the operand is in memory.
const Kernel* prologue_of(std::span<const Kernel> kernels, const Operand& operand);

/// Whether a tensor is so much smaller than a kernel's that its traffic and its memory hardly count.
inline bool is_negligible(const Buffer& buffer, const Kernel& kernel) {
  return 16 * elements(buffer.shape) <= elements(kernel.shape);
}

/// An operand that passes through tiles in shared memory, where kernels/prologue.cuh runs its prologue if it has one.
struct TiledOperand {
  TiledOperand(const Context& context, std::span<const Kernel> kernels, const Operand& operand);

  /// Adds the prologue to the arguments, and returns its definition.
  std::string add_program(Arguments& arguments, const Context& context, std::string_view type = "Source",
                          std::string_view name = "prologue") const;
  /// For so many threads to run the prologue on so many elements.
  [[nodiscard]] double cycles(int threads, double elements) const;

  const Kernel* prologue;
  std::vector<Operand> tiles;  ///< What arrives, each with the operand's shape.
  bool is_possible = true;
  int registers = 0;  ///< That a thread keeps for the prologue.

 private:
  Routes routes_;
  double instructions_ = 0;  ///< For each element.
  double latency_ = 120;     ///< Of a tile, in cycles.
};

/// Whether a step is a single matrix product and the prologue of its operand `x`, which tiles can run.
bool is_product_with_prologue(std::span<const Kernel> kernels, const TiledOperand& x);

/// Both operands of a weight gradient.
struct TiledGradient {
  TiledGradient(const Context& context, std::span<const Kernel> kernels, const WeightGradient& gradient)
      : context(context), gradient(gradient), x(context, kernels, gradient.x), dy(context, kernels, gradient.dy) {}

  [[nodiscard]] bool has_prologue() const { return x.prologue != nullptr || dy.prologue != nullptr; }
  /// A window's padding would pass through x's prologue.
  [[nodiscard]] bool is_possible() const {
    return x.is_possible && dy.is_possible && (x.prologue == nullptr || gradient.window.empty());
  }
  /// Adds the prologues to the arguments, and returns their definitions.
  std::string add_programs(Arguments& arguments) const;

  const Context& context;
  const WeightGradient& gradient;
  TiledOperand x;
  TiledOperand dy;
};

}  // namespace spotweld::cuda
