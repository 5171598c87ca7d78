// Moves runs of elements between a plan's buffers and the type that arithmetic uses.
#pragma once

#include "cpu/numbers.hpp"
#include "plan/executable.hpp"

namespace spotweld::cpu {

/// A buffer in one call.
struct Array {
  std::byte* data = nullptr;
  DType dtype = DType::Float32;

  template <class T>
  void read(int64_t offset, int64_t stride, int64_t count, T* __restrict values) const {
    visit(dtype, [&]<class S>(S) {
      const S* source = reinterpret_cast<const S*>(data) + offset;
      if (stride == 1) {  // Apart, so that it becomes vector loads.
        for (int64_t i = 0; i < count; ++i) values[i] = decode<T>(source[i]);
      } else {
        for (int64_t i = 0; i < count; ++i) values[i] = decode<T>(source[i * stride]);
      }
    });
  }

  template <class T>
  void write(int64_t offset, int64_t stride, int64_t count, const T* values) const {
    visit(dtype, [=, this]<class S>(S) {
      S* __restrict target = reinterpret_cast<S*>(data) + offset;
      if (stride == 1) {
        for (int64_t i = 0; i < count; ++i) target[i] = encode<S>(values[i]);
      } else {
        for (int64_t i = 0; i < count; ++i) target[i * stride] = encode<S>(values[i]);
      }
    });
  }
};

struct Buffers {
  const KernelPlan& plan;
  const Memory& memory;

  Array operator[](BufferId id) const { return {memory.address(plan, id), plan.buffers[id].dtype}; }
};

}  // namespace spotweld::cpu
