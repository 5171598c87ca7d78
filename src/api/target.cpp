#include "api/target.hpp"

#include "base/check.hpp"
#include "base/environment.hpp"
#include "base/parse.hpp"
#include "cuda/engine.hpp"
#include "spotweld/version.hpp"

namespace spotweld::api {
namespace {

/// The number behind a prefix, as in "cuda:1".
std::optional<int> number_after(std::string_view prefix, std::string_view text) {
  return text.starts_with(prefix) ? parse_integer<int>(text.substr(prefix.size())) : std::nullopt;
}

}  // namespace

Target::Target(std::string_view device, bool is_shared) : name(device) {
  if (device == "cpu") return;
  if (const auto capability = number_after("sm_", device)) {
    check(*capability >= cuda::kOldestCapability, "device: Spotweld needs sm_{} or later, got {}",
          cuda::kOldestCapability, device);
    hardware = {.capability = *capability};
  } else {
    const auto ordinal = device == "cuda" ? std::optional(cuda::Device::current()) : number_after("cuda:", device);
    if (!ordinal) fail(R"(device: expected "cpu", "cuda", "cuda:N" or "sm_NN", got "{}")", device);
    gpu = &cuda::Device::get(*ordinal);
    hardware = gpu->hardware();
    name = fmt::format("cuda:{}", *ordinal);
  }
  hardware->portable = environment("SPOTWELD_PORTABLE") == "1";
  hardware->is_shared = is_shared;
}

TargetInfo Target::info() const { return hardware ? cuda::target_info(*hardware) : TargetInfo{}; }

std::string Target::kernel_stamp() const {
  return hardware ? fmt::format("{} sm_{} ", kVersion, hardware->capability) : fmt::format("{} cpu", kVersion);
}

std::string Target::stamp() const {
  if (!hardware) return kernel_stamp();
  return fmt::format("{}{} SMs{}{}", kernel_stamp(), hardware->multiprocessors, hardware->portable ? " portable" : "",
                     hardware->is_shared ? " shared" : "");
}

}  // namespace spotweld::api
