#include "cuda/runtime/driver.hpp"

namespace spotweld::cuda {
namespace {

constexpr const char* kDriverFile = "libcuda.so.1";

Driver open_driver() {
  Library library(kDriverFile);
  check(library.found(), "cuda: no NVIDIA driver is installed ({})", library.error());
  Driver api{std::move(library)};
  api.require(api.cuInit(0), "start the NVIDIA driver");
  api.require(api.cuDriverGetVersion(&api.version), "read the driver's version");
  // Kernel parameters beyond 4 KB arrived with 12.1.
  check(api.version >= 12010, "cuda: the driver supports CUDA {}.{}; Spotweld needs 12.1 or later", api.version / 1000,
        api.version % 1000 / 10);
  return api;
}

}  // namespace

std::string Driver::describe(Status status) const {
  const char* name = nullptr;
  const char* text = nullptr;
  if (cuGetErrorName(status, &name) != Status::Success || cuGetErrorString(status, &text) != Status::Success) {
    return fmt::format("error {}", static_cast<int>(status));
  }
  return fmt::format("{} ({})", text, name);
}

const Driver& driver() {
  static const Driver api = open_driver();
  return api;
}

std::optional<int> driver_major() {
  auto* get_version = Library(kDriverFile).find<Status(int*)>("cuDriverGetVersion");
  int version = 0;
  if (get_version == nullptr || get_version(&version) != Status::Success) return {};
  return version / 1000;
}

}  // namespace spotweld::cuda
