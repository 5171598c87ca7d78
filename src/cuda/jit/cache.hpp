// Compiled kernels, tuning results and verdicts on disk. Trouble with the disk is no error: it only costs their making.
#pragma once

#include <filesystem>
#include <optional>
#include <string_view>

#include "base/fingerprint.hpp"
#include "cuda/runtime/binary.hpp"

namespace spotweld::cuda {

struct CacheUsage {
  std::filesystem::path folder;
  std::size_t entries = 0;
  std::uintmax_t bytes = 0;
  std::uintmax_t limit = 0;
};

/// It counts and deletes only files that are named like its entries, since the folder may hold others.
class DiskCache {
 public:
  /// Throws if SPOTWELD_CACHE_MB is not a size.
  DiskCache();

  /// Empty if there is no such file. Reading counts as a use.
  [[nodiscard]] std::string read_entry(std::string_view key, std::string_view extension) const;
  void write_entry(std::string_view key, std::string_view extension, std::string_view entry) const;

  /// Nothing if the entry is missing, damaged, of another format, or for another key with the same fingerprint.
  [[nodiscard]] std::optional<Binary> find(std::string_view key) const;
  void store(std::string_view key, const Binary& binary) const;

  /// Deletes the entries that were used longest ago, until the rest are within the limit.
  void trim() const;
  /// Throws if an entry cannot be deleted.
  void clear() const;
  [[nodiscard]] CacheUsage usage() const;

 private:
  [[nodiscard]] std::filesystem::path path_of(std::string_view key, std::string_view extension) const;

  std::filesystem::path folder_;
  std::uintmax_t limit_;
};

}  // namespace spotweld::cuda
