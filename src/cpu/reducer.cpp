#include "cpu/reducer.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

namespace spotweld::cpu {
namespace {

double identity(Op op) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  return op == Op::Max ? -kInfinity : op == Op::Min ? kInfinity : 0;
}

/// Calls `f` with the function that combines two values of a sum or an extreme.
template <class F>
void with_combiner(Op op, F f) {
  if (op == Op::Max) return f([](double a, double b) { return a > b || std::isnan(a) ? a : b; });
  if (op == Op::Min) return f([](double a, double b) { return a < b || std::isnan(a) ? a : b; });
  f([](double a, double b) { return a + b; });
}

}  // namespace

Reducer::Reducer(Op op, const Tiling& tiling)
    : op_(op),
      tiling_(tiling),
      sums_(tiling.bands() * tiling.columns.size(), identity(op)),
      squares_(op == Op::Moments ? sums_.size() : 0),
      shifts_(squares_.size()) {}

template <class T>
void Reducer::add(int64_t band, bool top, const Tile& part, const T* values) {
  const int64_t at = band * tiling_.columns.size() + part.columns.begin;
  const int64_t width = part.columns.size();
  const T* const end = values + part.size();
  double* __restrict sums = &sums_[at];
  if (op_ != Op::Moments) {
    return with_combiner(op_, [=](auto combine) {
      for (const T* row = values; row != end; row += width) {
        for (int64_t i = 0; i < width; ++i) sums[i] = combine(sums[i], row[i]);
      }
    });
  }
  double* __restrict squares = &squares_[at];
  double* __restrict shifts = &shifts_[at];
  if (top) {
    for (int64_t i = 0; i < width; ++i) shifts[i] = std::isfinite(values[i]) ? values[i] : 0;
  }
  for (; values != end; values += width) {
    for (int64_t i = 0; i < width; ++i) {
      const double deviation = values[i] - shifts[i];
      sums[i] += deviation;
      squares[i] += deviation * deviation;
    }
  }
}

void Reducer::finish(Array result) const {
  const int64_t width = tiling_.columns.size();
  const int64_t results = tiling_.matrices * width;
  const auto count = static_cast<double>(tiling_.rows.size());
  std::vector<double> merged(op_ == Op::Moments ? 2 * results : results, identity(op_));

  // Calls f(the result's index, the partial's index, the band's rows).
  const auto each_partial = [&](auto f) {
    for (int64_t band = 0; band < tiling_.bands(); ++band) {
      const int64_t matrix = band / tiling_.rows.count();
      const auto rows = static_cast<double>(tiling_.rows[band % tiling_.rows.count()].size());
      for (int64_t i = 0; i < width; ++i) f(matrix * width + i, band * width + i, rows);
    }
  };
  if (op_ == Op::Moments) {
    each_partial([&](int64_t to, int64_t at, double rows) { merged[to] += rows * shifts_[at] + sums_[at]; });
    for (int64_t i = 0; i < results; ++i) merged[i] /= count;
    each_partial([&](int64_t to, int64_t at, double rows) {
      const double within = std::max(squares_[at] - sums_[at] * sums_[at] / rows, 0.0);
      const double apart = shifts_[at] - merged[to] + sums_[at] / rows;
      merged[results + to] += (within + rows * apart * apart) / count;
    });
  } else {
    with_combiner(op_, [&](auto combine) {
      each_partial([&](int64_t to, int64_t at, double) { merged[to] = combine(merged[to], sums_[at]); });
    });
  }
  result.write(0, 1, std::ssize(merged), merged.data());
}

template void Reducer::add(int64_t, bool, const Tile&, const float*);
template void Reducer::add(int64_t, bool, const Tile&, const double*);

}  // namespace spotweld::cpu
