#include "cpu/reducer.hpp"

#include <algorithm>
#include <cmath>

namespace spotweld::cpu {

Reducer::Reducer(Op op, const Tiling& tiling)
    : moments_(op == Op::Moments),
      tiling_(tiling),
      sums_(tiling.bands() * tiling.columns.size()),
      squares_(moments_ ? sums_.size() : 0),
      shifts_(squares_.size()) {}

template <class T>
void Reducer::add(int64_t band, bool top, const Tile& part, const T* values) {
  const int64_t at = band * tiling_.columns.size() + part.columns.begin;
  const int64_t width = part.columns.size();
  const T* const end = values + part.size();
  double* __restrict sums = &sums_[at];
  if (!moments_) {
    for (; values != end; values += width) {
      for (int64_t i = 0; i < width; ++i) sums[i] += values[i];
    }
    return;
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
  std::vector<double> merged(moments_ ? 2 * results : results);

  // Calls f(the result's index, the partial's index, the band's rows).
  const auto each_partial = [&](auto f) {
    for (int64_t band = 0; band < tiling_.bands(); ++band) {
      const int64_t matrix = band / tiling_.rows.count();
      const auto rows = static_cast<double>(tiling_.rows[band % tiling_.rows.count()].size());
      for (int64_t i = 0; i < width; ++i) f(matrix * width + i, band * width + i, rows);
    }
  };
  if (moments_) {
    each_partial([&](int64_t to, int64_t at, double rows) { merged[to] += rows * shifts_[at] + sums_[at]; });
    for (int64_t i = 0; i < results; ++i) merged[i] /= count;
    each_partial([&](int64_t to, int64_t at, double rows) {
      const double within = std::max(squares_[at] - sums_[at] * sums_[at] / rows, 0.0);
      const double apart = shifts_[at] - merged[to] + sums_[at] / rows;
      merged[results + to] += (within + rows * apart * apart) / count;
    });
  } else {
    each_partial([&](int64_t to, int64_t at, double) { merged[to] += sums_[at]; });
  }
  result.write(0, std::ssize(merged), merged.data());
}

template void Reducer::add(int64_t, bool, const Tile&, const float*);
template void Reducer::add(int64_t, bool, const Tile&, const double*);

}  // namespace spotweld::cpu
