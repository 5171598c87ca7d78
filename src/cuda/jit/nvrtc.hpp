// One compilation by NVRTC.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "cuda/jit/source.hpp"
#include "cuda/runtime/binary.hpp"

namespace spotweld::cuda {

/// Folders in which to look for NVRTC before the system's search path.
void set_nvrtc_folders(std::vector<std::string> folders);

/// Major and minor. Throws if there is no NVRTC.
std::pair<int, int> nvrtc_version();

/// The newest architecture that NVRTC knows whose code runs on the given one: itself, or an earlier minor version.
/// Nothing for a GPU of a later generation than NVRTC.
std::optional<std::string> nvrtc_architecture(std::string_view architecture);

/// Stands for the embedded headers, which are several times as long as a binary.
std::uint64_t headers_fingerprint();

/// All that decides a binary besides its source: NVRTC's version, the options and the embedded headers.
std::string describe_toolchain(std::string_view architecture);

/// Throws with the compiler's log if the source does not compile.
Binary run_nvrtc(const Source& source, std::string_view architecture);

}  // namespace spotweld::cuda
