#pragma once

#include <cstring>
#include <typeinfo>
#include <vector>

#include "cuda/runtime/device.hpp"
#include "plan/executable.hpp"

namespace spotweld::cuda {

/// `offset` is in bytes.
struct MappedTensor {
  TensorMapLayout layout;
  BufferId buffer = -1;
  int64_t offset = 0;
};

/// A struct that a kernel is passed: its declaration and its bytes, which grow together and so cannot disagree.
/// Pointers, scalars and tensor maps are holes, which each call fills. A name that ends in "[]" appends to an array.
class Arguments {
 public:
  /// For the types that both compilers know.
  template <class T>
  void add(std::string_view name, const T& value) {
    static const std::string type = unqualified_name(typeid(T));
    add(type, name, value);
  }
  template <class T>
  void add(std::string_view type, std::string_view name, const T& value) {
    const int position = declare(type, name, sizeof(T), alignof(T));
    std::memcpy(data() + position, &value, sizeof(T));
  }
  /// `type` is a struct with those fields and no others.
  void add(std::string_view type, std::string_view name, const Arguments& fields);
  /// As a struct without a name.
  void add(std::string_view name, const Arguments& fields);
  /// `offset` is in bytes. Without a buffer the pointer is null.
  void add_pointer(std::string_view pointee, std::string_view name, BufferId buffer, int64_t offset = 0);
  void add_scalar(std::string_view type, std::string_view name, int index, DType real);
  void add(std::string_view name, const MappedTensor& tensor);

  /// Other members may go before and after the fields.
  [[nodiscard]] std::string definition(std::string_view name, std::string_view before = "",
                                       std::string_view after = "") const;
  [[nodiscard]] int size() const { return static_cast<int>(round_up(std::max(end_, 1), alignment_)); }

  /// The struct for one call. A tensor map is encoded again only if its tensor has moved.
  void* bind(const KernelPlan& plan, const Memory& memory);

 private:
  struct Field {
    std::string type;
    std::string name;
    int count = 0;
  };
  struct Hole {
    int position = 0;
    BufferId buffer = -1;
    int64_t offset = 0;
  };
  struct MapHole : MappedTensor {
    int position = 0;
    void* address = nullptr;
  };
  struct ScalarHole {
    int position = 0;
    int index = 0;
    bool is_double = false;
  };

  static std::string unqualified_name(const std::type_info& type);
  /// Returns the position of the field's bytes.
  int declare(std::string_view type, std::string_view name, int size, int alignment);
  [[nodiscard]] std::string declarations(std::string_view before_each) const;
  std::byte* data() { return reinterpret_cast<std::byte*>(storage_.data()); }

  std::vector<Field> fields_;
  std::vector<TensorMap> storage_;  // For its alignment.
  int end_ = 0;
  int alignment_ = 1;
  std::vector<Hole> pointers_;
  std::vector<ScalarHole> scalars_;
  std::vector<MapHole> maps_;
};

}  // namespace spotweld::cuda
