#include "graph/shape.hpp"

#include <functional>
#include <numeric>

namespace spotweld {

int64_t product(const Shape& shape, int begin, int end) {
  if (begin >= end) return 1;
  return std::accumulate(shape.begin() + begin, shape.begin() + end, int64_t{1}, std::multiplies{});
}

Shape with_channels(Shape shape, int64_t count) {
  shape.back() = count;
  return shape;
}

Strides dense_strides(const Shape& shape) {
  Strides strides(shape.size());
  for (int axis = 0; axis < length(shape); ++axis) {
    strides[axis] = shape[axis] == 1 ? 0 : product(shape, axis + 1, length(shape));
  }
  return strides;
}

bool Coordinate::always_inside(const Shape& shape, int64_t extent) const {
  int64_t lowest = offset;
  int64_t highest = offset;
  for (int axis = 0; axis < length(shape); ++axis) {
    (steps[axis] < 0 ? lowest : highest) += steps[axis] * (shape[axis] - 1);
  }
  return divisor == 1 && lowest >= 0 && highest < extent;
}

IndexMap identity_map(int rank) {
  IndexMap map(rank, Coordinate{.steps = std::vector<int64_t>(rank)});
  for (int axis = 0; axis < rank; ++axis) map[axis].steps[axis] = 1;
  return map;
}

}  // namespace spotweld
