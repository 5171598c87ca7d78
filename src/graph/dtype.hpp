#pragma once

#include <cstdint>
#include <string_view>

namespace spotweld {

/// Rounding to any type is to nearest even. Integers saturate, and NaN gives 0. FP8 saturates at its largest finite
/// value, and NaN stays. Bool is `!= 0`.
enum class DType : std::uint8_t {
  Bool,
  UInt8,
  Int8,
  Int32,
  Int64,
  Float8E4M3,
  Float8E5M2,
  Float16,
  BFloat16,
  Float32,
  Float64,
};

std::string_view name(DType dtype);
DType parse_dtype(std::string_view text);
int size_of(DType dtype);
/// Whether `value` is one of the values of an integer type, or of Bool.
bool holds(DType integer, double value);

constexpr bool is_float(DType dtype) { return dtype >= DType::Float8E4M3; }
constexpr bool is_fp8(DType dtype) { return dtype == DType::Float8E4M3 || dtype == DType::Float8E5M2; }
constexpr bool is_half(DType dtype) { return dtype == DType::Float16 || dtype == DType::BFloat16; }
/// The 8-bit operands of a contraction.
constexpr bool is_quantized(DType dtype) { return dtype == DType::Int8 || is_fp8(dtype); }

/// The largest value of one of those.
constexpr double top_of(DType quantized) {
  return quantized == DType::Int8 ? 127 : quantized == DType::Float8E4M3 ? 448 : 57344;
}

/// FP8 only stores values: arithmetic on them, and their gradients, are fp32.
constexpr DType arithmetic(DType dtype) { return is_fp8(dtype) ? DType::Float32 : dtype; }

/// PyTorch's rule for two tensors, with int32 in place of int16.
constexpr DType promote(DType a, DType b) {
  const DType low = arithmetic(a) < arithmetic(b) ? arithmetic(a) : arithmetic(b);
  const DType high = arithmetic(a) < arithmetic(b) ? arithmetic(b) : arithmetic(a);
  if (low == DType::Float16 && high == DType::BFloat16) return DType::Float32;
  return low == DType::UInt8 && high == DType::Int8 ? DType::Int32 : high;
}

/// The floating type in which values of `dtype` are summed.
constexpr DType accumulator(DType dtype) { return promote(dtype, DType::Float32); }

}  // namespace spotweld
