#include "graph/dtype.hpp"

#include <array>

#include "base/check.hpp"
#include "base/math.hpp"

namespace spotweld {
namespace {

constexpr std::array<std::string_view, 8> kNames{"bool",    "uint8",    "int32",   "int64",
                                                 "float16", "bfloat16", "float32", "float64"};
constexpr std::array<int, 8> kSizes{1, 1, 4, 8, 2, 2, 4, 8};

}  // namespace

std::string_view name(DType dtype) { return kNames[static_cast<int>(dtype)]; }

int size_of(DType dtype) { return kSizes[static_cast<int>(dtype)]; }

DType parse_dtype(std::string_view text) {
  for (int i = 0; i < length(kNames); ++i) {
    if (kNames[i] == text) return static_cast<DType>(i);
  }
  fail("dtype: expected one of {}, got \"{}\"", fmt::join(kNames, ", "), text);
}

}  // namespace spotweld
