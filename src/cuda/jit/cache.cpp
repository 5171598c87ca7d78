#include "cuda/jit/cache.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <fstream>

#include "base/check.hpp"
#include "base/environment.hpp"
#include "base/files.hpp"
#include "base/parse.hpp"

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

std::uintmax_t size_limit() {
  const std::string text = environment("SPOTWELD_CACHE_MB").value_or("1000");
  const auto megabytes = parse_integer<std::uint32_t>(text);
  check(megabytes.has_value(), R"(cache: SPOTWELD_CACHE_MB must be a whole number of megabytes, got "{}")", text);
  return std::uintmax_t{*megabytes} * 1'000'000;
}

struct CachedFile {
  fs::path path;
  std::uintmax_t bytes = 0;
  std::pair<std::time_t, long> last_use;
};

/// A kernel, a tuning result, a verdict, or the draft of one that a killed process left behind.
bool is_entry_name(const fs::path& name) {
  if (name.extension() == ".draft") return is_entry_name(name.stem().stem());
  const std::string hash = name.stem();
  return (name.extension() == ".kernel" || name.extension() == ".tuning" || name.extension() == ".verdict") &&
         hash.size() == 16 && hash.find_first_not_of("0123456789abcdef") == std::string::npos;
}

std::vector<CachedFile> list_entries(const fs::path& folder) {
  std::vector<CachedFile> files;
  std::error_code error;
  for (fs::directory_iterator item(folder, error), end; item != end; item.increment(error)) {
    struct stat status {};
    if (is_entry_name(item->path().filename()) && lstat(item->path().c_str(), &status) == 0 && S_ISREG(status.st_mode))
      files.push_back(
          {item->path(), static_cast<std::uintmax_t>(status.st_size), {status.st_atim.tv_sec, status.st_atim.tv_nsec}});
  }
  return files;
}

/// Most file systems would update the time of access once a day, or never.
void mark_used(const fs::path& path) {
  const std::array<timespec, 2> accessed_and_modified{{{.tv_nsec = UTIME_NOW}, {.tv_nsec = UTIME_OMIT}}};
  utimensat(AT_FDCWD, path.c_str(), accessed_and_modified.data(), 0);
}

/// Empty if the user has no home.
fs::path cache_folder() {
  if (const auto folder = environment("SPOTWELD_CACHE_DIR")) return *folder;
  if (const auto folder = environment("XDG_CACHE_HOME")) return fs::path(*folder) / "spotweld";
  if (const auto folder = environment("HOME")) return fs::path(*folder) / ".cache" / "spotweld";
  return {};
}

}  // namespace

DiskCache::DiskCache() : folder_(cache_folder()), limit_(size_limit()) {}

fs::path DiskCache::path_of(std::string_view key, std::string_view extension) const {
  return folder_ / fmt::format("{:016x}.{}", fingerprint(key), extension);
}

std::string DiskCache::read_entry(std::string_view key, std::string_view extension) const {
  const fs::path path = path_of(key, extension);
  std::error_code error;
  const std::uintmax_t size = fs::file_size(path, error);
  if (folder_.empty() || error || size > kMaxEntryBytes) return {};
  std::string entry(size, '\0');
  std::ifstream(path, std::ios::binary).read(entry.data(), std::ssize(entry));
  mark_used(path);
  return entry;
}

void DiskCache::write_entry(std::string_view key, std::string_view extension, std::string_view entry) const {
  if (folder_.empty()) return;
  std::error_code error;
  fs::create_directories(folder_, error);
  write_atomically(path_of(key, extension), entry);
}

std::optional<Binary> DiskCache::find(std::string_view key) const { return unpack(key, read_entry(key, "kernel")); }

void DiskCache::store(std::string_view key, const Binary& binary) const {
  write_entry(key, "kernel", pack(key, binary));
}

void DiskCache::trim() const {
  std::vector<CachedFile> files = list_entries(folder_);
  std::ranges::sort(files, std::greater{}, &CachedFile::last_use);
  std::uintmax_t bytes = 0;
  for (const CachedFile& file : files) {
    bytes += file.bytes;
    if (std::error_code ignored; bytes > limit_) fs::remove(file.path, ignored);
  }
}

void DiskCache::clear() const {
  for (const CachedFile& file : list_entries(folder_)) {
    std::error_code error;
    fs::remove(file.path, error);
    check(!error, "cache: cannot delete {}: {}", file.path.string(), error.message());
  }
}

CacheUsage DiskCache::usage() const {
  const std::vector<CachedFile> files = list_entries(folder_);
  CacheUsage usage{.folder = folder_, .entries = files.size(), .limit = limit_};
  for (const CachedFile& file : files) usage.bytes += file.bytes;
  return usage;
}

}  // namespace spotweld::cuda
