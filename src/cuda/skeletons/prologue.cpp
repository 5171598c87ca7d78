#include "cuda/skeletons/prologue.hpp"

#include "base/check.hpp"
#include "cuda/skeletons/costs.hpp"

namespace spotweld::cuda {

std::span<const Kernel> cores_of(std::span<const Kernel> kernels) {
  return {kernels.begin(), std::ranges::find_if_not(kernels, &Kernel::has_core)};
}

const Kernel* prologue_of(std::span<const Kernel> kernels, const Operand& operand) {
  for (const Kernel& kernel : kernels.subspan(cores_of(kernels).size())) {
    if (kernel.stores[0].buffer == operand.access.buffer && is_dense(operand.access, operand.shape) &&
        rows(kernel.shape) == rows(operand.shape) && channels(kernel.shape) == channels(operand.shape))
      return &kernel;
  }
  return nullptr;
}

TiledOperand::TiledOperand(const Context& context, std::span<const Kernel> kernels, const Operand& operand)
    : prologue(prologue_of(kernels, operand)) {
  if (prologue == nullptr) {
    tiles = {operand};
    return;
  }
  const Kernel& kernel = *prologue;
  const Program& program = kernel.program;
  routes_ = {routes_of(context, kernel, matrix_of(kernel), kVectorWidth).loads, {Route::kTile}};
  instructions_ = 0.8 + 1.3 * instructions(program);
  for (int i = 0; i < length(program.loads); ++i) {
    const Access& load = program.loads[i];
    const Buffer& buffer = context.plan.buffers[load.buffer];
    Route& route = routes_.loads[i];
    if (is_column(route)) {
      registers += kVectorWidth;
    } else if (buffer.is_bits) {
      registers += 2 * kVectorWidth;
      instructions_ += 4.5;
      latency_ = 300;
    } else if (route == Route::kVector && is_half(buffer.dtype) && row_pitch(load, kernel.shape)) {
      route = Route::kTile;
      tiles.push_back({operand.shape, load});
      tiles.back().access.strides = reshape_strides(kernel.shape, load.strides, operand.shape).value_or(Strides{});
      instructions_ += 1.2;
    } else {
      // A value for each image, such as a gate. Only the cache can hide that load.
      is_possible &= route == Route::kVector && is_negligible(buffer, kernel);
      registers += 2 * kVectorWidth;
      instructions_ += 3;
    }
  }
  constexpr int kMostTiles = 3;
  constexpr int kMostRegisters = 40;
  is_possible &= is_half(context.plan.dtype(operand)) && program.indices.empty() && !tiles.empty() &&
                 length(tiles) <= kMostTiles && registers <= kMostRegisters && instructions_ <= 40;
}

std::string TiledOperand::add_program(Arguments& arguments, const Context& context, std::string_view type,
                                      std::string_view name) const {
  if (prologue == nullptr) return "";
  const ProgramCode program(context, *prologue, matrix_of(*prologue), routes_);
  arguments.add(type, name, program.fields);
  return program.definition(type);
}

double TiledOperand::cycles(int threads, double elements) const {
  if (prologue == nullptr) return 0;
  // A multiprocessor issues for 128 threads a cycle, if enough warps hide each other's latencies.
  return latency_ + elements * instructions_ / 128 * (1 + 64.0 / threads);
}

bool is_product_with_prologue(std::span<const Kernel> kernels, const TiledOperand& x) {
  const std::vector<Product>& products = std::get<Convolution>(kernels[0].core).products;
  return kernels.size() == 2 && x.prologue != nullptr && x.is_possible && products.size() == 1 &&
         products[0].window.empty();
}

std::string TiledGradient::add_programs(Arguments& arguments) const {
  const std::string first = x.add_program(arguments, context, "SourceOfX", "x_prologue");
  return first + dy.add_program(arguments, context, "SourceOfDy", "dy_prologue");
}

}  // namespace spotweld::cuda
