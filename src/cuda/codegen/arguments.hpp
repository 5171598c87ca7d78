#pragma once

#include <cstring>
#include <vector>

#include "cuda/runtime/device.hpp"
#include "plan/executable.hpp"

namespace spotweld::cuda {

/// The bytes of a kernel's argument struct, laid out field by field as the compiler would. Pointers, scalars and
/// tensor maps are holes, which each call fills.
class Arguments {
 public:
  template <class T>
  void add(const T& value) {
    const int position = reserve(sizeof(T), alignof(T));
    std::memcpy(data() + position, &value, sizeof(T));
  }
  /// `offset` is in bytes.
  void add_pointer(BufferId buffer, int64_t offset = 0);
  void add_scalar(int index, DType real);
  void add_map(const TensorMapLayout& layout, BufferId buffer, int64_t offset = 0);
  /// Pads, as at the start or the end of a nested struct.
  void align(int alignment) { reserve(0, alignment); }

  /// The struct for one call. A tensor map is encoded again only if its tensor has moved.
  void* bind(const KernelPlan& plan, const Memory& memory);

  [[nodiscard]] int size() const { return size_; }

 private:
  struct Hole {
    int position = 0;
    BufferId buffer = -1;
    int64_t offset = 0;
  };
  struct MapHole : Hole {
    TensorMapLayout layout;
    void* address = nullptr;
  };

  struct ScalarHole {
    int position = 0;
    int index = 0;
    bool is_double = false;
  };

  int reserve(int size, int alignment);
  std::byte* data() { return reinterpret_cast<std::byte*>(storage_.data()); }

  std::vector<TensorMap> storage_;  // For its alignment.
  int size_ = 0;
  std::vector<Hole> pointers_;
  std::vector<ScalarHole> scalars_;
  std::vector<MapHole> maps_;
};

}  // namespace spotweld::cuda
