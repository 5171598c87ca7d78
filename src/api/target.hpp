#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "cuda/runtime/device.hpp"

namespace spotweld::api {

/// What a plan is made for.
struct Target {
  /// Takes "cpu", "cuda", "cuda:N" or "sm_NN". Throws if there is no such GPU.
  explicit Target(std::string_view device, bool is_shared = false);

  /// For the planner.
  [[nodiscard]] TargetInfo info() const;
  /// The release and the architecture. `stamp` starts with it.
  [[nodiscard]] std::string kernel_stamp() const;
  /// All that decides whether a tuning result still holds.
  [[nodiscard]] std::string stamp() const;

  std::string name;                        ///< With the GPU's number.
  std::optional<cuda::Hardware> hardware;  ///< None for the CPU.
  cuda::Device* gpu = nullptr;             ///< Null for an architecture too.
};

}  // namespace spotweld::api
