// Compiled kernels on disk. Trouble with the disk is never an error: it only costs a compilation.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string_view>

#include "cuda/compiler.hpp"

namespace spotweld::cuda {

/// FNV-1a: the same in every process and release.
std::uint64_t fingerprint(std::string_view bytes);

class DiskCache {
 public:
  /// Lives in SPOTWELD_CACHE_DIR, or else under the user's cache folder.
  DiskCache();

  /// Nothing if the entry is missing, damaged, of another format, or for another key with the same fingerprint.
  [[nodiscard]] std::optional<Binary> find(std::string_view key) const;
  void store(std::string_view key, const Binary& binary) const;

 private:
  [[nodiscard]] std::filesystem::path path_of(std::string_view key) const;

  std::filesystem::path folder_;  ///< Empty if the user has no home.
};

}  // namespace spotweld::cuda
