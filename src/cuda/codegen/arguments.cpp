#include "cuda/codegen/arguments.hpp"

#include <cxxabi.h>

#include "base/check.hpp"

namespace spotweld::cuda {

void Arguments::add(std::string_view type, std::string_view name, const Arguments& fields) {
  const int position = declare(type, name, fields.size(), fields.alignment_);
  std::copy_n(reinterpret_cast<const std::byte*>(fields.storage_.data()), fields.end_, data() + position);
  const auto adopt = [&](auto& own, const auto& holes) {
    for (const auto& hole : holes) own.emplace_back(hole).position += position;
  };
  adopt(pointers_, fields.pointers_);
  adopt(scalars_, fields.scalars_);
  adopt(maps_, fields.maps_);
}

void Arguments::add(std::string_view name, const Arguments& fields) {
  add(fmt::format("struct {{{} }}", fields.declarations(" ")), name, fields);
}

void Arguments::add_pointer(std::string_view pointee, std::string_view name, BufferId buffer, int64_t offset) {
  const int position = declare(std::string(pointee) + "*", name, sizeof(void*), alignof(void*));
  if (buffer >= 0) pointers_.push_back({position, buffer, offset});
}

void Arguments::add_scalar(std::string_view type, std::string_view name, int index, DType real) {
  scalars_.push_back({declare(type, name, size_of(real), size_of(real)), index, real == DType::Float64});
}

void Arguments::add(std::string_view name, const MappedTensor& tensor) {
  maps_.push_back({tensor, declare("TensorMap", name, sizeof(TensorMap), alignof(TensorMap))});
}

std::string Arguments::definition(std::string_view name, std::string_view before, std::string_view after) const {
  return fmt::format("struct {} {{{}{}\n{}}};\n", name, before, declarations("\n  "), after);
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

std::string Arguments::unqualified_name(const std::type_info& type) {
  const std::unique_ptr<char, void (*)(void*)> text(abi::__cxa_demangle(type.name(), nullptr, nullptr, nullptr), free);
  const std::string name = text.get();
  return name.substr(name.rfind(':') + 1);
}

int Arguments::declare(std::string_view type, std::string_view name, int size, int alignment) {
  // A field that repeats in any other way does not compile.
  const bool appends =
      name.ends_with("[]") && !fields_.empty() && fields_.back().name == name && fields_.back().type == type;
  fields_.reserve(8);  // Most structs then never grow.
  storage_.reserve(2);
  if (!appends) fields_.push_back({std::string(type), std::string(name)});
  ++fields_.back().count;
  alignment_ = std::max(alignment_, alignment);
  end_ = static_cast<int>(round_up(end_, alignment)) + size;
  storage_.resize(ceil_div(end_, sizeof(TensorMap)));
  return end_ - size;
}

std::string Arguments::declarations(std::string_view before_each) const {
  std::string text;
  for (const auto& [type, name, count] : fields_) {
    text.append(before_each).append(type).append(" ").append(name).append(";");
    if (name.ends_with("[]")) text.insert(text.size() - 2, std::to_string(count));
  }
  return text;
}

}  // namespace spotweld::cuda
