// The C++ type of each DType, and the conversions between them.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "graph/dtype.hpp"

namespace spotweld::cpu {

/// Not `bool`, so that any byte may be read.
enum class Bool : std::uint8_t {};
enum class Float8E4M3 : std::uint8_t {};
enum class Float8E5M2 : std::uint8_t {};
enum class Float16 : std::uint16_t {};
enum class BFloat16 : std::uint16_t {};

/// Calls `f` with a zero of the type that holds `dtype`.
template <class F>
void visit(DType dtype, F&& f) {
  // clang-format off
  switch (dtype) {
    case DType::Bool:       return f(Bool{});
    case DType::UInt8:      return f(std::uint8_t{});
    case DType::Int8:       return f(std::int8_t{});
    case DType::Int32:      return f(std::int32_t{});
    case DType::Int64:      return f(std::int64_t{});
    case DType::Float8E4M3: return f(Float8E4M3{});
    case DType::Float8E5M2: return f(Float8E5M2{});
    case DType::Float16:    return f(Float16{});
    case DType::BFloat16:   return f(BFloat16{});
    case DType::Float32:    return f(float{});
    case DType::Float64:    return f(double{});
  }
  // clang-format on
}

template <class T>
constexpr DType dtype_of = std::is_same_v<T, float> ? DType::Float32 : DType::Float64;

/// A stored value as the `float` or `double` that arithmetic uses.
template <class T, class S>
T decode(S x) {
  if constexpr (std::is_same_v<S, Bool>) {
    return x != Bool{} ? 1 : 0;
  } else if constexpr (std::is_same_v<S, Float8E5M2>) {
    return decode<T>(static_cast<Float16>(static_cast<std::uint32_t>(x) << 8));
  } else if constexpr (std::is_same_v<S, Float8E4M3>) {
    // Its fields, moved into those of a half, whose bias is greater by 8.
    const auto bits = static_cast<std::uint32_t>(x);
    const std::uint32_t magnitude = bits & 0x7f;
    return decode<T>(static_cast<Float16>((bits & 0x80) << 8 | (magnitude == 0x7f ? 0x7e00 : magnitude << 7))) * 256;
  } else if constexpr (std::is_same_v<S, BFloat16>) {
    return std::bit_cast<float>(static_cast<std::uint32_t>(x) << 16);
  } else if constexpr (std::is_same_v<S, Float16>) {
    const auto bits = static_cast<std::uint32_t>(x);
    const std::uint32_t magnitude = bits & 0x7fff;
    const std::uint32_t subnormal = std::bit_cast<std::uint32_t>(static_cast<float>(bits & 0x3ff) * 0x1p-24F);
    const std::uint32_t normal = (magnitude << 13) + (magnitude < 0x7c00 ? 0x38000000 : 0x70000000);
    return std::bit_cast<float>((bits & 0x8000) << 16 | (magnitude < 0x400 ? subnormal : normal));
  } else {
    return static_cast<T>(x);
  }
}

/// The bits of `x` as a float, rounded to odd, so that a second rounding to fewer bits acts as the only one.
inline std::uint32_t float_bits(double x) {
  const auto nearest = static_cast<float>(x);
  const std::uint32_t toward_zero = std::bit_cast<std::uint32_t>(nearest) - (std::abs(nearest) > std::abs(x));
  return toward_zero | (nearest != x);
}
inline std::uint32_t float_bits(float x) { return std::bit_cast<std::uint32_t>(x); }

/// Drops the low `count` bits, to nearest even.
constexpr std::uint32_t round_off(std::uint32_t bits, int count) {
  return (bits + (1U << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

/// The FP8 value nearest to a float's bits, in the format with this many bits of mantissa.
template <int Mantissa>
std::uint32_t fp8_bits(std::uint32_t bits, float largest) {
  constexpr std::uint32_t kRebias = (128 - (1 << (6 - Mantissa))) << 23;
  constexpr std::uint32_t kLeastNormal = kRebias + (1 << 23);
  // A float this large has the spacing of the subnormals, so the addition does the rounding.
  constexpr auto kRounder = std::bit_cast<float>(kLeastNormal + ((23 - Mantissa) << 23));
  const std::uint32_t magnitude = std::min(bits & 0x7fffffff, float_bits(largest));
  const std::uint32_t subnormal = float_bits(std::bit_cast<float>(magnitude) + kRounder) & 0xf;
  const std::uint32_t finite = magnitude < kLeastNormal ? subnormal : round_off(magnitude - kRebias, 23 - Mantissa);
  return (bits & 0x7fffffff) > 0x7f800000 ? 0x7f : (bits >> 24 & 0x80) | finite;
}

/// Rounds as `DType` says.
template <class S, class T>
S encode(T x) {
  if constexpr (std::is_same_v<S, Bool>) {
    return static_cast<Bool>(x != 0);
  } else if constexpr (std::is_same_v<S, Float8E4M3>) {
    return static_cast<S>(fp8_bits<3>(float_bits(x), 448));
  } else if constexpr (std::is_same_v<S, Float8E5M2>) {
    return static_cast<S>(fp8_bits<2>(float_bits(x), 57344));
  } else if constexpr (std::is_same_v<S, BFloat16>) {
    return static_cast<BFloat16>(std::isnan(x) ? 0x7fc0 : round_off(float_bits(x), 16));
  } else if constexpr (std::is_same_v<S, Float16>) {
    const std::uint32_t bits = float_bits(x);
    const std::uint32_t magnitude = bits & 0x7fffffff;
    // A float next to 0.5 has the spacing of the subnormal halves, so the addition does the rounding.
    const std::uint32_t subnormal = std::bit_cast<std::uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) & 0x7ff;
    const std::uint32_t finite = magnitude < 0x38800000 ? subnormal : round_off(magnitude - 0x38000000, 13);
    const std::uint32_t beyond = magnitude > 0x7f800000 ? 0x7e00 : 0x7c00;
    return static_cast<Float16>((bits >> 16 & 0x8000) | (magnitude < 0x47800000 ? finite : beyond));
  } else if constexpr (std::is_integral_v<S>) {
    using Limits = std::numeric_limits<S>;
    if (x >= static_cast<T>(Limits::max())) return Limits::max();
    if (x <= static_cast<T>(Limits::min())) return Limits::min();
    return std::isnan(x) ? 0 : static_cast<S>(std::rint(x));
  } else {
    return static_cast<S>(x);
  }
}

}  // namespace spotweld::cpu
