#include "cuda/skeletons/hopper.hpp"

#include <cstdlib>

namespace spotweld::cuda {
namespace {

/// An im2col map's windows start at its lower corner, and the last so far past the input's last pixel.
int64_t upper_corner(const Taps& taps, int64_t inputs, int64_t outputs) {
  return taps.corner() + (outputs - 1) * taps.stride - (inputs - 1);
}

int64_t reach(const Taps& taps) { return int64_t{taps.size - 1} * std::abs(taps.dilation); }

}  // namespace

bool wgmma_takes(const Hardware& hardware, DType operand) {
  return hardware.has_wgmma() && !hardware.portable && (is_half(operand) || is_quantized(operand));
}

bool suits_hopper(const Context& context, const Operand& operand, bool tf32) {
  const DType dtype = context.plan.dtype(operand);
  return wgmma_takes(context.hardware, tf32 ? DType::Float16 : dtype) &&
         channels(operand.shape) * size_of(dtype) % kTmaAlignment == 0;
}

bool fits_im2col(const Operand& x, const StaticWindow& window, const Volume& outputs) {
  // The axes share 16 bits for each corner.
  const int limit = (1 << (16 / window.rank - 1)) - 1;
  const auto fits = [&](const Taps& taps, int64_t inputs, int64_t count) {
    constexpr int kStrideLimit = 8;
    return reach(taps) <= limit && std::max(taps.stride, taps.divisor) <= kStrideLimit &&
           std::abs(taps.corner()) <= limit && std::abs(upper_corner(taps, inputs, count)) <= limit;
  };
  const Volume inputs = as_volume(x.shape);
  return window.is_matrix || (fits(window.d, inputs.d, outputs.d) && fits(window.h, inputs.h, outputs.h) &&
                              fits(window.w, inputs.w, outputs.w));
}

int halo_of(const StaticWindow& window, int taps) {
  return to_index(round_up(int64_t{taps - 1} * std::abs(window.w.dilation), kHalo));
}

std::optional<Volume> with_halo(const Operand& x, const StaticWindow& window, Volume outputs, int taps) {
  const Taps& row = window.w;
  const int64_t beyond = int64_t{taps - 1} * std::abs(row.dilation);
  if (taps == 1 || taps > kHalo + 1 || beyond > kBox || row.stride * window.phases() > 1 || row.corner() > 0) return {};
  // A tap that runs off the end of a row wraps into the next row's left padding, so one margin serves both sides.
  // A load for later taps starts past that padding.
  const int64_t left = -row.corner();
  outputs.w = taps < row.size ? outputs.w + beyond
                              : std::max({as_volume(x.shape).w + left, outputs.w + beyond - left, outputs.w});
  return fits_im2col(x, window, outputs) ? std::optional(outputs) : std::nullopt;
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

MappedTensor im2col_map(const KernelPlan& plan, const Operand& x, const StaticWindow& window, const Volume& outputs,
                        int pixels) {
  const int rank = length(x.shape);
  TensorMapLayout layout{.dtype = plan.dtype(x), .rank = rank, .pixels = static_cast<uint32_t>(pixels)};
  for (int i = 0; i < rank; ++i) layout.sizes[i] = to_index(x.shape[rank - 1 - i]);
  for (int i = 0; i < rank - 1; ++i) {
    // The plan gives an axis of size 1 no stride.
    const int64_t stride = x.access.strides[rank - 2 - i];
    layout.byte_strides[i] = size_of(layout.dtype) * (stride > 0 ? stride : product(x.shape, rank - 1 - i, rank));
  }
  for (int i = 0; i < window.rank; ++i) {
    const Taps taps = std::array{window.w, window.h, window.d}[i];
    const int64_t count = std::array{outputs.w, outputs.h, outputs.d}[i];
    layout.steps[i + 1] = taps.stride;
    layout.lower_corner[i] = taps.corner();
    layout.upper_corner[i] = static_cast<int>(upper_corner(taps, x.shape[rank - 2 - i], count));
  }
  return {layout, x.access.buffer, x.access.offset * size_of(layout.dtype)};
}

MappedTensor filter_map(const KernelPlan& plan, const Product& product, const Packing& packing, int box_filters) {
  const Access& access = product.w.access;
  Shape shape = product.w.shape;
  if (packing.is_used()) shape = {shape[0], 1, shape[2] / packing.size, shape[3] * packing.size};
  const DType dtype = plan.dtype(access);
  const bool is_batched = product.batches > 1;
  const auto filters = static_cast<uint64_t>(shape[0] / product.batches);
  const auto count = static_cast<uint64_t>(shape[2] * product.batches);
  const auto row = static_cast<uint64_t>(shape[3] * size_of(dtype));
  return {{.dtype = dtype,
           .rank = 3,
           .sizes = {static_cast<uint64_t>(shape[3]), count, filters},
           .byte_strides = {is_batched ? row * filters : row, is_batched ? row : row * count},
           .box = {box_columns(dtype), 1, static_cast<uint32_t>(std::min(packing.box_rows(), box_filters))}},
          access.buffer,
          access.offset * size_of(dtype)};
}

std::optional<Operand> as_tile(const Access& access, const Matrix& matrix) {
  const Shape shape{matrix.rows(), matrix.columns()};
  const std::optional<Access> flat = flattened(access, matrix);
  return flat && row_pitch(*flat, shape) ? std::optional(Operand{shape, *flat}) : std::nullopt;
}

Arguments epilogue_arguments(const KernelPlan& plan, const Kernel& kernel, const Matrix& matrix, const Routes& routes,
                             std::string_view type, const ProgramCode& program) {
  Arguments fields;
  const auto add_maps = [&](std::string_view name, const std::vector<Route>& side, auto access_of) {
    for (int i = 0; i < length(side); ++i) {
      const auto tile = side[i] == Route::kTile ? as_tile(access_of(i), matrix) : std::nullopt;
      if (!tile) continue;
      MappedTensor map = matrix_map(plan, tile->access, tile->shape, kBox);
      map.layout.rounds = false;
      fields.add(name, map);
    }
    if (!contains(side, Route::kTile)) fields.add(name, TensorMap{});
  };
  add_maps("loads[]", routes.loads, [&](int i) { return kernel.program.loads[i]; });
  add_maps("stores[]", routes.stores, [&](int i) { return destination(kernel, kernel.stores[i]); });
  fields.add(type, "program", program.fields);
  return fields;
}

}  // namespace spotweld::cuda
