// What each chip has, and how fast it is. No other file tests a compute capability.
#pragma once

#include <string>

#include "plan/target.hpp"

namespace spotweld::cuda {

constexpr int kOldestCapability = 80;
/// Of the rows that TMA moves, in bytes.
constexpr int kTmaAlignment = 16;
/// A kernel's parameter must stay below 32 KB.
constexpr int kMaxArgumentBytes = 32'000;

/// What kernels are planned for. The defaults are an H100's, the only chip whose rates have been measured.
struct Hardware {
  int capability = 90;
  int multiprocessors = 132;
  int shared_bytes = most_shared_bytes(capability);  ///< That one block may ask for.
  bool portable = false;                             ///< Tensor cores go unused, as SPOTWELD_PORTABLE=1 asks.
  /// Other streams' kernels, such as collectives, may hold multiprocessors for long. No launch then needs them all.
  bool is_shared = false;

  Rates rates{.bytes = 2.8e6, .tensor_flops = 6e8, .float_flops = 2.5e7};
  // The skeletons' cost models count the cycles of one multiprocessor.
  double cycles_per_microsecond = 1800;
  double macs_per_cycle = 2048;
  double bytes_per_cycle = 12.5;

  [[nodiscard]] bool has_wgmma() const { return capability == 90; }
  [[nodiscard]] bool has_dependent_launch() const { return capability >= 90; }
  /// NVRTC's name for it. Only the "a" variant has wgmma.
  [[nodiscard]] std::string architecture() const {
    return "sm_" + std::to_string(capability) + (has_wgmma() ? "a" : "");
  }

  /// The data-centre chips have more than the others of their generation.
  static constexpr int most_shared_bytes(int capability) {
    if (capability == 80 || capability == 87) return 163 * 1024;
    return (capability >= 90 && capability < 120 ? 227 : 99) * 1024;
  }
};

}  // namespace spotweld::cuda
