#pragma once

#include <vector>

#include "cpu/buffers.hpp"
#include "cpu/tiling.hpp"

namespace spotweld::cpu {

/// Reduces each column of each matrix of a tiling. Every band has partial results of its own, in fp64.
class Reducer {
 public:
  Reducer(Op op, const Tiling& tiling);

  /// Adds the values of a part of a band. `top` says that it starts in the band's first row.
  template <class T>
  void add(int64_t band, bool top, const Tile& part, const T* values);
  /// Merges the bands in order.
  void finish(Array result) const;

 private:
  Op op_;
  Tiling tiling_;
  std::vector<double> sums_;  ///< Or the extremes.
  // Moments are taken about the band's first value, which is near enough to the mean that nothing cancels.
  std::vector<double> squares_;
  std::vector<double> shifts_;
};

}  // namespace spotweld::cpu
