#include "cpu/accessor.hpp"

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
    if (scaled < 0 || (!coordinate.floors && scaled % coordinate.divisor != 0) || position >= extent) return {};
    offset += position * stride;
  }
  return offset;
}

}  // namespace

// Reshapes the access so that its last axis is as long a run as it can be, with no guard changing along it.
Accessor::Accessor(const Access& access, const Shape& shape, const Buffers& buffers)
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

template <class F>
void Accessor::each_run(int64_t first, int64_t count, F f) const {
  const int last = length(shape_) - 1;
  Index index{first};
  for (int axis = last; axis > 0; --axis) {
    index[axis] = index[0] % shape_[axis];
    index[0] /= shape_[axis];
  }
  for (int64_t done = 0; done < count;) {
    const int64_t run = std::min(count - done, shape_[last] - index[last]);
    f(locate(access_, index), done, run);
    done += run;
    index[last] += run;
    for (int axis = last; axis > 0 && index[axis] == shape_[axis]; --axis) {
      index[axis] = 0;
      ++index[axis - 1];
    }
  }
}

template <class T>
void Accessor::load(int64_t first, int64_t count, T* values) const {
  each_run(first, count, [&](std::optional<int64_t> offset, int64_t done, int64_t run) {
    if (offset) {
      array_.read(*offset, access_.strides.back(), run, values + done);
    } else {
      std::fill_n(values + done, run, T{0});
    }
  });
}

template <class T>
void Accessor::store(int64_t first, int64_t count, const T* values) const {
  each_run(first, count, [&](std::optional<int64_t> offset, int64_t done, int64_t run) {
    if (offset) array_.write(*offset, access_.strides.back(), run, values + done);
  });
}

template void Accessor::load(int64_t, int64_t, float*) const;
template void Accessor::load(int64_t, int64_t, double*) const;
template void Accessor::store(int64_t, int64_t, const float*) const;
template void Accessor::store(int64_t, int64_t, const double*) const;

}  // namespace spotweld::cpu
