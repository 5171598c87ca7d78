#include "spotweld/plan.hpp"

#include <ostream>

#include "api/compiled.hpp"
#include "base/check.hpp"

namespace spotweld::api {

const std::string& Plan::device() const { return compiled_->device(); }
const std::vector<TensorInfo>& Plan::inputs() const { return compiled_->inputs(); }
const std::vector<TensorInfo>& Plan::outputs() const { return compiled_->outputs(); }
std::size_t Plan::workspace_bytes() const { return compiled_->workspace_bytes(); }
void Plan::autotune() { compiled_ = compiled_->autotuned(); }
void Plan::save(const std::filesystem::path& path) const { compiled_->save(path); }
Plan load(const std::filesystem::path& path, std::string_view device) { return Plan(Compiled::load(path, device)); }
std::ostream& operator<<(std::ostream& stream, const Plan& plan) { return stream << plan.compiled_->to_string(); }

void Plan::run(const Arguments& arguments, void* workspace, std::size_t workspace_bytes, void* stream) const {
  std::vector<void*> addresses;
  std::vector<double> scalars;
  const auto take = [&](const TensorInfo& info) {
    const auto found = arguments.find(info.name);
    check(found != arguments.end(), "run: {} is missing", info.name);
    const auto* address = std::get_if<const void*>(&found->second);
    check(info.is_scalar == (address == nullptr), "run: {} must be {}", info.name,
          info.is_scalar ? "a number, got a pointer" : "a pointer, got a number");
    if (address != nullptr) {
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
  compiled_->variant(addresses, {})
      ->run(addresses, scalars, {static_cast<std::byte*>(workspace), workspace_bytes}, stream);
}

}  // namespace spotweld::api
