#pragma once

#include "cpu/buffers.hpp"

namespace spotweld::cpu {

/// Reads or writes through an access, for consecutive elements of a kernel's shape.
class Accessor {
 public:
  Accessor(const Access& access, const Shape& shape, const Buffers& buffers);

  template <class T>
  void load(int64_t first, int64_t count, T* values) const;
  template <class T>
  void store(int64_t first, int64_t count, const T* values) const;

 private:
  /// Calls `f(offset, done, count)` for each run of evenly spaced elements. The offset is empty where a guard misses.
  template <class F>
  void each_run(int64_t first, int64_t count, F f) const;

  Array array_;
  Access access_;
  Shape shape_;
};

}  // namespace spotweld::cpu
