#include "graph/dtype.hpp"

#include <array>
#include <cmath>

#include "base/check.hpp"
#include "base/math.hpp"

namespace spotweld {
namespace {

constexpr std::array<std::string_view, 11> kNames{"bool",     "uint8",         "int8",        "int32",
                                                  "int64",    "float8_e4m3fn", "float8_e5m2", "float16",
                                                  "bfloat16", "float32",       "float64"};
constexpr std::array<int, 11> kSizes{1, 1, 1, 4, 8, 1, 1, 2, 2, 4, 8};

}  // namespace

std::string_view name(DType dtype) { return kNames[static_cast<int>(dtype)]; }

int size_of(DType dtype) { return kSizes[static_cast<int>(dtype)]; }

bool holds(DType integer, double value) {
  const double count = integer == DType::Bool ? 2 : std::ldexp(1, 8 * size_of(integer));
  const double lowest = integer <= DType::UInt8 ? 0 : -count / 2;
  return value == std::floor(value) && value >= lowest && value < lowest + count;
}

DType parse_dtype(std::string_view text) {
  if (contains(kNames, text)) return static_cast<DType>(position_of(kNames, text));
  fail("dtype: expected one of {}, got \"{}\"", fmt::join(kNames, ", "), text);
}

}  // namespace spotweld
