// NVRTC, loaded at run time, behind a disk cache.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "cuda/jit/source.hpp"
#include "cuda/runtime/binary.hpp"

namespace spotweld::cuda {

/// A binary for each source, for an architecture such as "sm_90a". Needs no GPU. Those that neither this process
/// nor the disk cache has are compiled on all cores.
std::vector<std::shared_ptr<const Binary>> compile(std::span<const Source> sources, std::string_view architecture);

/// Identifies a kernel by its source, the embedded headers and the architecture. Needs no NVRTC.
std::uint64_t digest(const Source& source, std::string_view architecture);

/// Offers a binary from elsewhere, such as a plan file. `compile` takes it for a source with that digest.
void offer(std::uint64_t digest, Binary binary);

}  // namespace spotweld::cuda
