#pragma once

#include <vector>

#include "cpu/accessor.hpp"

namespace spotweld::cpu {

/// The most elements that a program takes at once: enough to hide the dispatch, few enough to stay in the L1 cache.
constexpr int64_t kSpan = 512;

/// Runs a program on spans of consecutive elements, one instruction at a time.
template <class T>
class Interpreter {
 public:
  Interpreter(const Program& program, const Shape& shape, const Buffers& buffers);

  /// Points a core result's register at its values for the next span.
  void bind(Register core_result, const T* values) { registers_[core_result] = values; }
  /// Loads are copies, so a store may then overwrite their source.
  void run(int64_t first, int64_t count);
  const T* operator[](Register value) const { return registers_[value]; }

 private:
  T* storage(Register value) { return storage_.data() + (value - program_.first_load()) * span_; }

  const Program& program_;
  const Shape& shape_;
  int64_t span_;
  std::vector<Accessor> loads_;
  std::vector<T> storage_;
  std::vector<const T*> registers_;
};

}  // namespace spotweld::cpu
