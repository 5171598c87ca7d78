#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <fstream>
#include <random>
#include <string>
#include <string_view>

namespace spotweld {

/// Waits until a file's bytes, or a folder's names, are on the disk.
inline std::error_code flush_to_disk(const std::filesystem::path& path) {
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  const std::error_code error(file < 0 || fsync(file) != 0 ? errno : 0, std::generic_category());
  if (file >= 0) close(file);
  return error;
}

/// Writes under another name and then renames, so that a reader sees the whole file or what was there before. If it is
/// durable, that also holds after a loss of power, and no later write overtakes it.
inline std::error_code write_atomically(const std::filesystem::path& path, std::string_view bytes,
                                        bool is_durable = false) {
  const std::filesystem::path draft = path.string() + "." + std::to_string(std::random_device()()) + ".draft";
  std::ofstream file(draft, std::ios::binary);
  file << bytes;
  file.close();
  std::error_code error(file ? 0 : errno != 0 ? errno : EIO, std::generic_category());
  if (!error && is_durable) error = flush_to_disk(draft);
  if (!error) std::filesystem::rename(draft, path, error);
  // The file is in place whatever this says, and not every file system can flush a folder.
  if (!error && is_durable) flush_to_disk(path.parent_path() / ".");
  if (std::error_code ignored; error) std::filesystem::remove(draft, ignored);
  return error;
}

}  // namespace spotweld
