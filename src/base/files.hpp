#pragma once

#include <cerrno>
#include <filesystem>
#include <fstream>
#include <random>
#include <string>
#include <string_view>

namespace spotweld {

/// Writes under another name and then renames, so that a reader sees the whole file or what was there before.
inline std::error_code write_atomically(const std::filesystem::path& path, std::string_view bytes) {
  const std::filesystem::path draft = path.string() + "." + std::to_string(std::random_device()()) + ".draft";
  std::ofstream file(draft, std::ios::binary);
  file << bytes;
  file.close();
  std::error_code error(file ? 0 : errno != 0 ? errno : EIO, std::generic_category());
  if (!error) std::filesystem::rename(draft, path, error);
  if (std::error_code ignored; error) std::filesystem::remove(draft, ignored);
  return error;
}

}  // namespace spotweld
