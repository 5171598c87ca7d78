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

cuda::Hardware planned_as(const cuda::Hardware& hardware, std::string_view name) {
  const int capability = number_after("sm_", name).value_or(0);
  check(capability >= cuda::kOldestCapability, R"(device: SPOTWELD_PLAN_AS must be sm_{} or later, got "{}")",
        cuda::kOldestCapability, name);
  const cuda::Hardware limited = cuda::limited_to(hardware, capability);
  check(limited.has_wgmma() <= hardware.has_wgmma() && limited.has_fp8_mma() <= hardware.has_fp8_mma(),
        "device: SPOTWELD_PLAN_AS is {}, which has instructions that sm_{} lacks", name, hardware.capability);
  return limited;
}

}  // namespace

Target::Target(std::string_view device, bool is_shared) : name(device) {
  if (device == "cpu") return;
  if (const auto capability = number_after("sm_", device)) {
    check(*capability >= cuda::kOldestCapability, "device: Spotweld needs sm_{} or later, got {}",
          cuda::kOldestCapability, device);
    hardware = cuda::describe(*capability);
  } else {
    const auto ordinal = device == "cuda" ? std::optional(cuda::Device::current()) : number_after("cuda:", device);
    if (!ordinal) fail(R"(device: expected "cpu", "cuda", "cuda:N" or "sm_NN", got "{}")", device);
    gpu = &cuda::Device::get(*ordinal);
    hardware = gpu->hardware();
    name = fmt::format("cuda:{}", *ordinal);
  }
  if (const auto other = environment("SPOTWELD_PLAN_AS")) hardware = planned_as(*hardware, *other);
  hardware->portable = environment("SPOTWELD_PORTABLE") == "1";
  hardware->is_shared = is_shared;
}

TargetInfo Target::info() const { return hardware ? cuda::target_info(*hardware) : TargetInfo{}; }

std::string Target::kernel_stamp() const {
  return hardware ? fmt::format("{} sm_{} ", kVersion, hardware->real_capability) : fmt::format("{} cpu", kVersion);
}

std::string Target::stamp() const {
  if (!hardware) return kernel_stamp();
  const bool pretends = hardware->capability != hardware->real_capability;
  return fmt::format("{}{} SMs{}{}{}", kernel_stamp(), hardware->multiprocessors,
                     pretends ? fmt::format(" as sm_{}", hardware->capability) : "",
                     hardware->portable ? " portable" : "", hardware->is_shared ? " shared" : "");
}

}  // namespace spotweld::api
