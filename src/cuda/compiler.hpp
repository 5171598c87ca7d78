// NVRTC, loaded at run time, behind a disk cache.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace spotweld::cuda {

/// One kernel. Its text may include the embedded headers of src/cuda/kernels by their file names.
struct Source {
  std::string name;
  std::string text;
};

struct Binary {
  std::string cubin;
  int registers = 0;
  int local_bytes = 0;  ///< Stack frame and spills, per thread.
  std::string log;      ///< The compiler's warnings and the report of ptxas.
};

/// A binary for each source, for an architecture such as "sm_90a". Needs no GPU. Those that neither this process
/// nor the disk cache has are compiled on all cores.
std::vector<std::shared_ptr<const Binary>> compile(std::span<const Source> sources, std::string_view architecture);

/// Identifies a kernel by its source, the embedded headers and the architecture. Needs no NVRTC.
std::uint64_t digest(const Source& source, std::string_view architecture);

/// Offers a binary from elsewhere, such as a plan file. `compile` takes it for a source with that digest.
void offer(std::uint64_t digest, Binary binary);

}  // namespace spotweld::cuda
