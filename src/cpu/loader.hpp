#pragma once

#include "cpu/buffers.hpp"

namespace spotweld::cpu {

/// Reads what an access gives for consecutive elements of a kernel's shape.
class Loader {
 public:
  Loader(const Access& access, const Shape& shape, const Buffers& buffers);

  template <class T>
  void load(int64_t first, int64_t count, T* values) const;

 private:
  Array array_;
  Access access_;
  Shape shape_;
};

}  // namespace spotweld::cpu
