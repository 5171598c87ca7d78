// What the two Hopper launchers share: what TMA can load, and how a tile is chosen.
#pragma once

#include "cuda/launch.hpp"

namespace spotweld::cuda {

// An H100's rates, in the cost models' unit: cycles of one multiprocessor.
constexpr double kMacsPerCycle = 2048;
constexpr double kMemoryBytesPerCycle = 12.5;

/// The time of things that overlap, though never perfectly.
double soft_max(std::initializer_list<double> times);

/// Whether a tensor is 16-bit rows of whole 16-byte pieces, on a GPU that has wgmma.
bool suits_hopper(const Context& context, const Operand& operand);

/// Whether an im2col map can slide the filter over `x`, for so many outputs down and across.
bool fits_im2col(const Operand& x, const Filter& filter, int64_t height, int64_t width);

/// The width of a row of outputs, gaps included, at which each tap of a filter's row is the same pixels shifted.
/// Nothing if the filter does not allow that.
std::optional<int64_t> halo_width(const Operand& x, const Filter& filter, int64_t height, int64_t width);

void add_matrix_map(Arguments& arguments, const Plan& plan, const Access& dense, const Shape& shape, int box_rows);
void add_im2col_map(Arguments& arguments, const Plan& plan, const Operand& x, const Filter& filter, int64_t height,
                    int64_t width, int pixels);

/// How many places down the cost model's ranking to choose: SPOTWELD_TILE_RANK, for tuning the model and for tests.
int tile_rank();

template <class Tile>
Tile choose_tile(std::vector<Tile> tiles) {
  std::ranges::stable_sort(tiles, {}, &Tile::cycles);
  return tiles[tile_rank() % length(tiles)];
}

/// The stages are a convolution, then any weight gradients that read its first store.
bool is_hopper_conv(const Context& context, std::span<const Kernel> stages);
Launch launch_hopper_conv(Context& context, const Step& stages);
bool is_hopper_wgrad(const Context& context, const Kernel& kernel);
Launch launch_hopper_wgrad(Context& context, const Kernel& kernel);

}  // namespace spotweld::cuda
