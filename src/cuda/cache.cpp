#include "cuda/cache.hpp"

#include <fmt/format.h>

#include <array>
#include <cstring>
#include <fstream>

#include "base/environment.hpp"
#include "base/files.hpp"

namespace spotweld::cuda {
namespace {

namespace fs = std::filesystem;

/// An entry is this head, the whole key, the log, the cubin, and a fingerprint of all of those.
struct Head {
  std::array<char, 8> magic{'s', 'p', 'o', 't', 'w', 'e', 'l', 'd'};
  std::uint32_t version = 1;
  std::int32_t registers = 0;
  std::int32_t local_bytes = 0;
  std::uint32_t key_bytes = 0;
  std::uint32_t log_bytes = 0;
  std::uint32_t cubin_bytes = 0;
};
static_assert(sizeof(Head) == 32);

constexpr std::uintmax_t kMaxEntryBytes = 256U << 20;

template <class T>
std::string bytes_of(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof(T)};
}

std::string pack(std::string_view key, const Binary& binary) {
  const Head head{.registers = binary.registers,
                  .local_bytes = binary.local_bytes,
                  .key_bytes = static_cast<std::uint32_t>(key.size()),
                  .log_bytes = static_cast<std::uint32_t>(binary.log.size()),
                  .cubin_bytes = static_cast<std::uint32_t>(binary.cubin.size())};
  const std::string body = bytes_of(head).append(key).append(binary.log).append(binary.cubin);
  return body + bytes_of(fingerprint(body));
}

std::optional<Binary> unpack(std::string_view key, const std::string& entry) {
  Head head;
  if (entry.size() < sizeof(head)) return std::nullopt;
  std::memcpy(&head, entry.data(), sizeof(head));
  const std::size_t log_at = sizeof(head) + head.key_bytes;
  const std::size_t cubin_at = log_at + head.log_bytes;
  if (cubin_at > entry.size()) return std::nullopt;
  Binary binary{.cubin = entry.substr(cubin_at, head.cubin_bytes),
                .registers = head.registers,
                .local_bytes = head.local_bytes,
                .log = entry.substr(log_at, head.log_bytes)};
  // One comparison checks the format, the key, the lengths and the fingerprint.
  if (pack(key, binary) != entry) return std::nullopt;
  return binary;
}

}  // namespace

fs::path cache_folder() {
  if (const auto folder = environment("SPOTWELD_CACHE_DIR")) return *folder;
  if (const auto folder = environment("XDG_CACHE_HOME")) return fs::path(*folder) / "spotweld";
  if (const auto folder = environment("HOME")) return fs::path(*folder) / ".cache" / "spotweld";
  return {};
}

DiskCache::DiskCache() : folder_(cache_folder()) {}

fs::path DiskCache::path_of(std::string_view key) const {
  return folder_ / fmt::format("{:016x}.kernel", fingerprint(key));
}

std::optional<Binary> DiskCache::find(std::string_view key) const {
  if (folder_.empty()) return std::nullopt;
  const fs::path path = path_of(key);
  std::error_code error;
  const std::uintmax_t size = fs::file_size(path, error);
  if (error || size > kMaxEntryBytes) return std::nullopt;
  std::string entry(size, '\0');
  std::ifstream(path, std::ios::binary).read(entry.data(), std::ssize(entry));
  return unpack(key, entry);
}

void DiskCache::store(std::string_view key, const Binary& binary) const {
  if (folder_.empty()) return;
  std::error_code error;
  fs::create_directories(folder_, error);
  write_atomically(path_of(key), pack(key, binary));
}

}  // namespace spotweld::cuda
