#include "cuda/skeletons/mma.hpp"

#include "base/check.hpp"
#include "cuda/skeletons/costs.hpp"
#include "cuda/skeletons/traffic.hpp"

namespace spotweld::cuda {

bool mma_takes(const Hardware& hardware, DType operand) {
  return !hardware.portable &&
         (is_half(operand) || operand == DType::Int8 || (is_fp8(operand) && hardware.has_fp8_mma()));
}

bool suits_mma(const Context& context, const Operand& operand, int64_t groups, bool tf32) {
  const DType dtype = context.plan.dtype(operand);
  int64_t reach = 1;
  for (int axis = 0; axis < length(operand.shape); ++axis)
    reach += operand.access.strides[axis] * (operand.shape[axis] - 1);
  return mma_takes(context.hardware, tf32 && dtype == DType::Float32 ? DType::Float16 : dtype) &&
         channels(operand.shape) / groups * size_of(dtype) % kPieceBytes == 0 &&
         reach * size_of(dtype) / kPieceBytes < int64_t{1} << 30;
}

bool suits_mma(const Context& context, const TiledOperand& operand, int64_t groups, bool tf32) {
  return operand.tiles.size() == 1 && (operand.prologue == nullptr || groups == 1) &&
         suits_mma(context, operand.tiles[0], groups, tf32);
}

bool has_small_coordinates(const Operand& x, const Window& window) {
  for (int axis = 0; axis < length(window); ++axis) {
    if (x.shape[axis + 1] + window[axis].span() >= 1 << 29) return false;
  }
  return taps(window) < 1 << 20;
}

int pieces_of(const KernelPlan& plan, const Operand& operand, int64_t count) {
  return to_index(count * size_of(plan.dtype(operand)) / kPieceBytes);
}

void add_pieces(Arguments& fields, std::string_view name, const KernelPlan& plan, const Operand& operand) {
  fields.add_pointer("const Piece", name, operand.access.buffer, operand.access.offset * size_of(plan.dtype(operand)));
}

Lattice make_lattice(const Volume& size, const Volume& strides) {
  const auto voxel = [](const Volume& v) {
    return Voxel{to_index(v.n), {to_index(v.d), to_index(v.h), to_index(v.w)}};
  };
  return {voxel(size), voxel(strides)};
}

Lattice make_lattice(const KernelPlan& plan, const Operand& x) {
  Strides strides = x.access.strides;
  for (int64_t& stride : strides) stride = pieces_of(plan, x, stride);
  return make_lattice(as_volume(x.shape), as_volume(strides, 0));
}

bool MmaCover::deepen(const Hardware& hardware) {
  constexpr int kDeepestRing = 384;  // In bytes of depth.
  stages = std::min(kDeepestRing / depth_bytes, hardware.shared_bytes_each(resident_blocks) / stage_bytes());
  // Beside wide sums, two deep stages never beat the four shallow ones that fit in their place.
  return stages >= (depth_bytes > 64 && warp_columns > 32 ? 3 : 2);
}

std::string MmaCover::name(std::string_view pass) const {
  return fmt::format("mma_{}_{}x{}x{}x{}{}", pass, channels, columns, depth_bytes, warps(),
                     prologues > 0 ? "_prologue" : "");
}

std::string MmaCover::source() const {
  return fmt::format("MmaTile{{.channels = {}, .columns = {}, .warp_columns = {}, .depth_bytes = {}, .stages = {}}}",
                     channels, columns, warp_columns, depth_bytes, stages);
}

double MmaCover::step_cycles(const Hardware& hardware) const {
  // Wider types multiply as much more slowly as a step has fewer of them.
  const double multiply = channels * columns * (depth_bytes / 2.0) / hardware.mma_macs_per_cycle;
  return (overlapped({multiply, stage_bytes() / 48.0}) + 16 * warps()) * (tf32 ? 1.15 : 1) +
         prologues;  // TF32 is rounded too.
}

double MmaCover::step_latency(const Hardware& hardware) const {
  return 0.78 * step_cycles(hardware) + 850.0 / ((stages - 1) * (stages - 1));
}

double MmaCover::microseconds(const KernelPlan& plan, const Step& step, const Hardware& hardware) const {
  const Hardware h100;
  const double share = static_cast<double>(hardware.multiprocessors) / h100.multiprocessors;
  const double cycles = overlapped({share * (busiest_steps * step_cycles(h100) + busiest_epilogues),
                                    std::min(1.0, share) * serial_steps * step_latency(h100)});
  // `fuse` compares this with PyTorch's time on an H100. But where there is no wgmma, PyTorch has none either.
  const double rate = hardware.has_wgmma() ? 1 : h100.macs_per_cycle / h100.mma_macs_per_cycle;
  return 3 + overlapped({cycles / rate / h100.cycles_per_microsecond, 1.1 * streaming_time(plan, step)}) +
         merging / hardware.cycles_per_microsecond;
}

}  // namespace spotweld::cuda
