#pragma once

#include <algorithm>
#include <cstdint>
#include <iterator>

namespace spotweld {

using std::int64_t;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
constexpr int64_t floor_div(int64_t a, int64_t b) { return a >= 0 ? a / b : -ceil_div(-a, b); }

/// A container's length as the signed type that ids and axes use.
template <class Range>
constexpr int length(const Range& range) {
  return static_cast<int>(std::size(range));
}

template <class Range, class T>
bool contains(const Range& range, const T& value) {
  return std::find(std::begin(range), std::end(range), value) != std::end(range);
}

/// The length if the value is not there.
template <class Range, class T>
int position_of(const Range& range, const T& value) {
  return static_cast<int>(std::find(std::begin(range), std::end(range), value) - std::begin(range));
}

}  // namespace spotweld
