// What the Hopper launchers share: what TMA can load, and its maps.
#pragma once

#include "cuda/skeletons/costs.hpp"
#include "cuda/skeletons/table.hpp"

namespace spotweld::cuda {

bool wgmma_takes(const Hardware& hardware, DType operand);
/// Whether wgmma takes a tensor's type, and TMA its rows.
bool suits_hopper(const Context& context, const Operand& operand, bool tf32 = false);

/// Whether an im2col map can slide the window over `x`, for so many outputs along each axis.
bool fits_im2col(const Operand& x, const StaticWindow& window, const Volume& outputs);

/// The pixels past a tile that so many neighbouring taps of a filter's row read.
int halo_of(const StaticWindow& window, int taps);
/// The outputs with the gaps between their rows at which each of those taps is the same pixels shifted.
/// Nothing if the window does not allow that.
std::optional<Volume> with_halo(const Operand& x, const StaticWindow& window, Volume outputs, int taps);
/// TMA is slow to fill in the channels that a box lacks.
inline bool fills_boxes(const Operand& x) { return channels(x.shape) % kBox == 0; }

MappedTensor matrix_map(const KernelPlan& plan, const Access& matrix, const Shape& shape, int box_rows);
MappedTensor im2col_map(const KernelPlan& plan, const Operand& x, const StaticWindow& window, const Volume& outputs,
                        int pixels);

MappedTensor filter_map(const KernelPlan& plan, const Product& product, const Packing& packing = {},
                        int box_filters = kBox);
/// The flattened access, if TMA can move it.
std::optional<Operand> as_tile(const Access& access, const Matrix& matrix);
/// What `Slots` reads. `type` is the program's.
Arguments epilogue_arguments(const KernelPlan& plan, const Kernel& kernel, const Matrix& matrix, const Routes& routes,
                             std::string_view type, const ProgramCode& program);

}  // namespace spotweld::cuda
