#include "spotweld/plan.hpp"

#include <ostream>

#include "api/compiled.hpp"
#include "base/check.hpp"

namespace spotweld::api {
namespace {

/// Tensors with gaps may interleave, such as two outputs that fill one buffer's channels.
bool is_dense(const TensorInfo& info) {
  return static_cast<int64_t>(info.bytes) == elements(info.shape) * size_of(parse_dtype(info.dtype));
}

/// Null pointers have an error of their own.
bool meet(const void* first, std::size_t first_bytes, const void* second, std::size_t second_bytes) {
  const auto a = reinterpret_cast<std::uintptr_t>(first);
  const auto b = reinterpret_cast<std::uintptr_t>(second);
  return a != 0 && b != 0 && std::max(a, b) < std::min(a + first_bytes, b + second_bytes);
}

/// Kernels read and write in any order, so an output on top of another tensor would be silently wrong.
void check_overlaps(std::span<const TensorInfo* const> tensors, std::span<void* const> addresses, std::size_t outputs) {
  for (std::size_t i = tensors.size() - outputs; i < tensors.size(); ++i) {
    for (std::size_t j = 0; j < i; ++j) {
      if (!meet(addresses[i], tensors[i]->bytes, addresses[j], tensors[j]->bytes)) continue;
      check(addresses[i] != addresses[j] && !is_dense(*tensors[i]) && !is_dense(*tensors[j]),
            "run: the output {} overlaps {}", tensors[i]->name, tensors[j]->name);
    }
  }
}

/// Only the first `bytes` are used, so the tensors may lie further on in the caller's block.
void check_workspace(std::span<const TensorInfo* const> tensors, std::span<void* const> addresses,
                     const void* workspace, std::size_t bytes) {
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    check(!meet(workspace, bytes, addresses[i], tensors[i]->bytes), "run: the workspace overlaps {}", tensors[i]->name);
  }
}

}  // namespace

const std::string& Plan::device() const { return compiled_->device(); }
const std::vector<TensorInfo>& Plan::inputs() const { return compiled_->inputs(); }
const std::vector<TensorInfo>& Plan::outputs() const { return compiled_->outputs(); }
std::size_t Plan::workspace_bytes() const { return compiled_->workspace_bytes(); }
void Plan::autotune() { compiled_ = compiled_->autotuned(); }
void Plan::save(const std::filesystem::path& path) const { write_file(path, compiled_->to_file()); }
Plan load(const std::filesystem::path& path, std::string_view device) { return Plan(Compiled::load(path, device)); }
std::ostream& operator<<(std::ostream& stream, const Plan& plan) { return stream << plan.compiled_->to_string(); }

void Plan::run(const Arguments& arguments, void* workspace, std::size_t workspace_bytes, void* stream) const {
  std::vector<const TensorInfo*> tensors;
  std::vector<void*> addresses;
  std::vector<double> scalars;
  const auto take = [&](const TensorInfo& info) {
    const auto found = arguments.find(info.name);
    check(found != arguments.end(), "run: {} is missing", info.name);
    const auto* address = std::get_if<const void*>(&found->second);
    check(info.is_scalar == (address == nullptr), "run: {} must be {}", info.name,
          info.is_scalar ? "a number, got a pointer" : "a pointer, got a number");
    if (address != nullptr) {
      tensors.push_back(&info);
      addresses.push_back(const_cast<void*>(*address));
    } else {
      const auto* whole = std::get_if<int64_t>(&found->second);
      scalars.push_back(whole != nullptr ? static_cast<double>(*whole) : std::get<double>(found->second));
    }
  };
  std::ranges::for_each(inputs(), take);
  std::ranges::for_each(outputs(), take);
  if (arguments.size() > inputs().size() + outputs().size()) {
    for (const auto& argument : arguments) {
      const auto is_named = [&](const TensorInfo& info) { return info.name == argument.first; };
      check(std::ranges::any_of(inputs(), is_named) || std::ranges::any_of(outputs(), is_named),
            "run: the plan has no input or output named {}", argument.first);
    }
  }
  check_overlaps(tensors, addresses, outputs().size());
  const Compiled::Pointer variant = compiled_->variant(addresses, {});
  check_workspace(tensors, addresses, workspace, std::min(workspace_bytes, variant->workspace_bytes()));
  variant->run(addresses, scalars, {static_cast<std::byte*>(workspace), workspace_bytes}, stream);
}

}  // namespace spotweld::api
