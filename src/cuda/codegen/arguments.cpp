#include "cuda/codegen/arguments.hpp"

namespace spotweld::cuda {

void Arguments::add_pointer(BufferId buffer, int64_t offset) {
  pointers_.push_back({reserve(sizeof(void*), alignof(void*)), buffer, offset});
}

void Arguments::add_scalar(int index, DType real) {
  scalars_.push_back({reserve(size_of(real), size_of(real)), index, real == DType::Float64});
}

void Arguments::add_map(const TensorMapLayout& layout, BufferId buffer, int64_t offset) {
  maps_.push_back({{reserve(sizeof(TensorMap), alignof(TensorMap)), buffer, offset}, layout});
}

void* Arguments::bind(const KernelPlan& plan, const Memory& memory) {
  for (const auto& [position, buffer, offset] : pointers_) {
    const std::byte* address = memory.address(plan, buffer) + offset;
    std::memcpy(data() + position, static_cast<const void*>(&address), sizeof(address));
  }
  for (const auto& [position, index, is_double] : scalars_) {
    const auto single = static_cast<float>(memory.scalars[index]);
    std::memcpy(data() + position, is_double ? static_cast<const void*>(&memory.scalars[index]) : &single,
                is_double ? 8 : 4);
  }
  for (MapHole& map : maps_) {
    void* address = memory.address(plan, map.buffer) + map.offset;
    if (address == map.address) continue;
    encode(*reinterpret_cast<TensorMap*>(data() + map.position), map.layout, address);
    map.address = address;
  }
  return data();
}

int Arguments::reserve(int size, int alignment) {
  size_ = static_cast<int>(round_up(size_, alignment)) + size;
  storage_.resize(ceil_div(size_, sizeof(TensorMap)));
  return size_ - size;
}

}  // namespace spotweld::cuda
