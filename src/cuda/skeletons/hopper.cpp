#include "cuda/skeletons/hopper.hpp"

#include <cmath>
#include <cstdlib>

namespace spotweld::cuda {
namespace {

/// An im2col map's windows start at its lower corner, and the last so far past the input's last pixel.
int64_t upper_corner(const Taps& taps, int64_t inputs, int64_t outputs) {
  return taps.corner() + (outputs - 1) * taps.stride - (inputs - 1);
}

int64_t reach(const Taps& taps) { return int64_t{taps.size - 1} * std::abs(taps.dilation); }

}  // namespace

double overlapped(std::initializer_list<double> times) {
  double sum = 0;
  for (const double time : times) sum += time * time * time * time;
  return std::sqrt(std::sqrt(sum));
}

double arithmetic_cost(const Program& program) {
  double work = 0;
  for (const Instruction& instruction : program.code) work += cost_of(instruction.op);
  return work;
}

bool wgmma_takes(const Hardware& hardware, DType operand) {
  return hardware.has_wgmma() && !hardware.portable && (is_half(operand) || is_quantized(operand));
}

bool suits_hopper(const Context& context, const Operand& operand) {
  const DType dtype = context.plan.dtype(operand);
  return wgmma_takes(context.hardware, dtype) && channels(operand.shape) * size_of(dtype) % kTmaAlignment == 0;
}

bool fits_im2col(const Operand& x, const StaticWindow& window, int64_t height, int64_t width) {
  const auto fits = [](const Taps& taps, int64_t inputs, int64_t outputs) {
    constexpr int kCornerLimit = 127;
    constexpr int kStrideLimit = 8;
    return reach(taps) <= kCornerLimit && std::max(taps.stride, taps.divisor) <= kStrideLimit &&
           std::abs(taps.corner()) <= kCornerLimit && std::abs(upper_corner(taps, inputs, outputs)) <= kCornerLimit;
  };
  return window.is_matrix || (fits(window.h, x.shape[1], height) && fits(window.w, x.shape[2], width));
}

std::optional<int64_t> halo_width(const Operand& x, const StaticWindow& window, int64_t height, int64_t width) {
  const Taps& taps = window.w;
  if (taps.size == 1 || taps.stride * taps.divisor * window.h.divisor > 1 || reach(taps) > kHalo || taps.corner() > 0)
    return {};
  // A tap that runs off the end of a row wraps into the next row's left padding, so one margin serves both sides.
  const int64_t left = -taps.corner();
  const int64_t padded = std::max({x.shape[2] + left, width + reach(taps) - left, width});
  return fits_im2col(x, window, height, padded) ? std::optional(padded) : std::nullopt;
}

MappedTensor matrix_map(const KernelPlan& plan, const Access& matrix, const Shape& shape, int box_rows) {
  const auto columns = static_cast<uint64_t>(to_index(channels(shape)));
  const DType dtype = plan.dtype(matrix);
  return {{.dtype = dtype,
           .rank = 2,
           .sizes = {columns, static_cast<uint64_t>(to_index(rows(shape)))},
           .byte_strides = {static_cast<uint64_t>(size_of(dtype) * row_pitch(matrix, shape).value_or(0))},
           .box = {box_columns(dtype), static_cast<uint32_t>(box_rows)}},
          matrix.buffer,
          matrix.offset * size_of(dtype)};
}

MappedTensor im2col_map(const KernelPlan& plan, const Operand& x, const StaticWindow& window, int64_t height,
                        int64_t width, int pixels) {
  TensorMapLayout layout{
      .dtype = plan.dtype(x),
      .rank = 4,
      .steps = {1, static_cast<uint32_t>(window.w.stride), static_cast<uint32_t>(window.h.stride), 1},
      .pixels = static_cast<uint32_t>(pixels),
      .lower_corner = {window.w.corner(), window.h.corner()},
      .upper_corner = {static_cast<int>(upper_corner(window.w, x.shape[2], width)),
                       static_cast<int>(upper_corner(window.h, x.shape[1], height))}};
  for (int axis = 0; axis < 4; ++axis) layout.sizes[axis] = to_index(x.shape[3 - axis]);
  for (int axis = 0; axis < 3; ++axis) {
    // The plan gives an axis of size 1 no stride.
    const int64_t stride = x.access.strides[2 - axis];
    layout.byte_strides[axis] = size_of(layout.dtype) * (stride > 0 ? stride : product(x.shape, 3 - axis, 4));
  }
  return {layout, x.access.buffer, x.access.offset * size_of(layout.dtype)};
}

MappedTensor filter_map(const KernelPlan& plan, const Product& product) {
  const auto& [shape, access] = product.w;
  const DType dtype = plan.dtype(access);
  const bool is_batched = product.batches > 1;
  const auto filters = static_cast<uint64_t>(shape[0] / product.batches);
  const auto count = static_cast<uint64_t>(taps(product.window) * product.batches);
  const auto row = static_cast<uint64_t>(shape[3] * size_of(dtype));
  return {{.dtype = dtype,
           .rank = 3,
           .sizes = {static_cast<uint64_t>(shape[3]), count, filters},
           .byte_strides = {is_batched ? row * filters : row, is_batched ? row : row * count},
           .box = {box_columns(dtype), 1, kBox}},
          access.buffer,
          access.offset * size_of(dtype)};
}

Arguments epilogue_arguments(const KernelPlan& plan, const Kernel& kernel, const Routes& routes, std::string_view type,
                             const ProgramCode& program) {
  Arguments fields;
  const auto add_maps = [&](std::string_view name, const std::vector<Route>& side, auto access_of) {
    for (int i = 0; i < length(side); ++i) {
      if (side[i] == Route::kTile) fields.add(name, matrix_map(plan, access_of(i), kernel.shape, kBox));
    }
    if (!contains(side, Route::kTile)) fields.add(name, TensorMap{});
  };
  add_maps("loads[]", routes.loads, [&](int i) { return kernel.program.loads[i]; });
  add_maps("stores[]", routes.stores, [&](int i) { return destination(kernel, kernel.stores[i]); });
  fields.add(type, "program", program.fields);
  return fields;
}

}  // namespace spotweld::cuda
