#include "cpu/loader.hpp"

#include <algorithm>
#include <array>
#include <numeric>
#include <optional>

namespace spotweld::cpu {
namespace {

using Index = std::array<int64_t, kMaxRank + 1>;

int64_t dot(const std::vector<int64_t>& steps, const Index& index) {
  return std::inner_product(steps.begin(), steps.end(), index.begin(), int64_t{0});
}

std::optional<int64_t> locate(const Access& access, const Index& index) {
  int64_t offset = access.offset + dot(access.strides, index);
  for (const auto& [coordinate, extent, stride] : access.guards) {
    const int64_t scaled = coordinate.offset + dot(coordinate.steps, index);
    const int64_t position = scaled / coordinate.divisor;
    if (scaled < 0 || scaled % coordinate.divisor != 0 || position >= extent) return {};
    offset += position * stride;
  }
  return offset;
}

}  // namespace

// Reshapes the access so that its last axis is as long a run as it can be, with no guard changing along it.
Loader::Loader(const Access& access, const Shape& shape, const Buffers& buffers)
    : array_(buffers[access.buffer]), access_(access), shape_(shape) {
  std::vector<std::vector<int64_t>*> maps{&access_.strides};
  for (Guard& guard : access_.guards) maps.push_back(&guard.coordinate.steps);

  for (int axis = length(shape_) - 1; axis > 0; --axis) {
    const auto continues = [&](const auto* steps) { return (*steps)[axis - 1] == (*steps)[axis] * shape_[axis]; };
    if (shape_[axis] != 1 && shape_[axis - 1] != 1 && !std::ranges::all_of(maps, continues)) continue;
    const int dropped = shape_[axis] == 1 ? axis : axis - 1;
    for (auto* steps : maps) steps->erase(steps->begin() + dropped);
    shape_[axis - 1] *= shape_[axis];
    shape_.erase(shape_.begin() + axis);
  }
  if (std::ranges::any_of(access_.guards, [](const Guard& guard) { return guard.coordinate.steps.back() != 0; })) {
    shape_.push_back(1);
    for (auto* steps : maps) steps->push_back(0);
  }
}

template <class T>
void Loader::load(int64_t first, int64_t count, T* values) const {
  const int last = length(shape_) - 1;
  Index index{first};
  for (int axis = last; axis > 0; --axis) {
    index[axis] = index[0] % shape_[axis];
    index[0] /= shape_[axis];
  }
  while (count > 0) {
    const int64_t run = std::min(count, shape_[last] - index[last]);
    if (const auto offset = locate(access_, index)) {
      array_.read(*offset, access_.strides[last], run, values);
    } else {
      std::fill_n(values, run, T{0});
    }
    values += run;
    count -= run;
    index[last] += run;
    for (int axis = last; axis > 0 && index[axis] == shape_[axis]; --axis) {
      index[axis] = 0;
      ++index[axis - 1];
    }
  }
}

template void Loader::load(int64_t, int64_t, float*) const;
template void Loader::load(int64_t, int64_t, double*) const;

}  // namespace spotweld::cpu
