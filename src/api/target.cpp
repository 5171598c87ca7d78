#include "api/target.hpp"

#include "base/check.hpp"
#include "base/environment.hpp"
#include "base/parse.hpp"
#include "spotweld/version.hpp"

namespace spotweld::api {
namespace {

/// The number behind a prefix, as in "cuda:1".
std::optional<int> number_after(std::string_view prefix, std::string_view text) {
  return text.starts_with(prefix) ? parse_integer<int>(text.substr(prefix.size())) : std::nullopt;
}

/// The shared memory that a block may ask for: the data-centre chips have more than the others of their generation.
int shared_kilobytes(int capability) {
  if (capability == 80 || capability == 87) return 163;
  return capability >= 90 && capability < 120 ? 227 : 99;
}

}  // namespace

Target::Target(std::string_view device) : name(device) {
  if (device == "cpu") return;
  if (const auto capability = number_after("sm_", device)) {
    check(*capability >= 80, "device: Spotweld needs sm_80 or later, got {}", device);
    hardware = {.capability = *capability, .shared_bytes = shared_kilobytes(*capability) * 1024};
    return;
  }
  const auto ordinal = device == "cuda" ? std::optional(cuda::Device::current()) : number_after("cuda:", device);
  if (!ordinal) fail(R"(device: expected "cpu", "cuda", "cuda:N" or "sm_NN", got "{}")", device);
  gpu = &cuda::Device::get(*ordinal);
  hardware = gpu->hardware();
  name = fmt::format("cuda:{}", *ordinal);
}

std::string Target::kernel_stamp() const {
  return hardware ? fmt::format("{} sm_{} ", kVersion, hardware->capability) : fmt::format("{} cpu", kVersion);
}

std::string Target::stamp() const {
  if (!hardware) return kernel_stamp();
  return fmt::format("{}{} SMs{}", kernel_stamp(), hardware->multiprocessors,
                     environment("SPOTWELD_PORTABLE") == "1" ? " portable" : "");
}

}  // namespace spotweld::api
