// Compiled kernels on disk. Trouble with the disk is never an error: it only costs a compilation.
#pragma once

#include <filesystem>
#include <optional>
#include <string_view>

#include "base/fingerprint.hpp"
#include "cuda/compiler.hpp"

namespace spotweld::cuda {

/// SPOTWELD_CACHE_DIR, or else a folder under the user's cache folder. Empty if the user has no home.
std::filesystem::path cache_folder();

class DiskCache {
 public:
  DiskCache();

  /// Nothing if the entry is missing, damaged, of another format, or for another key with the same fingerprint.
  [[nodiscard]] std::optional<Binary> find(std::string_view key) const;
  void store(std::string_view key, const Binary& binary) const;

 private:
  [[nodiscard]] std::filesystem::path path_of(std::string_view key) const;

  std::filesystem::path folder_;
};

}  // namespace spotweld::cuda
