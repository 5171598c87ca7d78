#pragma once

#include <cstdint>
#include <string_view>

namespace spotweld {

enum class DType : std::uint8_t { Bool, UInt8, Int32, Int64, Float16, BFloat16, Float32, Float64 };

std::string_view name(DType dtype);
DType parse_dtype(std::string_view text);
int size_of(DType dtype);

constexpr bool is_float(DType dtype) { return dtype >= DType::Float16; }
constexpr bool is_half(DType dtype) { return dtype == DType::Float16 || dtype == DType::BFloat16; }

/// PyTorch's rule for two tensors.
constexpr DType promote(DType a, DType b) {
  if (is_half(a) && is_half(b) && a != b) return DType::Float32;
  return a > b ? a : b;
}

/// The type in which values of `dtype` are summed.
constexpr DType accumulator(DType dtype) { return promote(dtype, DType::Float32); }

}  // namespace spotweld
