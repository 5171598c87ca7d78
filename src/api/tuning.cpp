#include "api/tuning.hpp"

#include <sstream>

#include "base/check.hpp"
#include "base/files.hpp"
#include "cuda/cache.hpp"

namespace spotweld::api {
namespace {

/// An entry is three lines: this key, the ranks, and a fingerprint of both.
std::string key_of(std::uint64_t graph, std::string_view stamp) {
  return fmt::format("spotweld tuning 1; {}; graph {:016x}\n", stamp, graph);
}

std::string pack(const std::string& key, const std::vector<int>& ranks) {
  const std::string body = fmt::format("{}{}\n", key, fmt::join(ranks, " "));
  return fmt::format("{}#{:016x}\n", body, fingerprint(body));
}

std::filesystem::path path_of(const std::string& key) {
  return cuda::cache_folder() / fmt::format("{:016x}.tuning", fingerprint(key));
}

}  // namespace

std::vector<int> recall_tuning(std::uint64_t graph, std::string_view stamp) {
  const std::string key = key_of(graph, stamp);
  std::error_code error;
  const std::uintmax_t size = std::filesystem::file_size(path_of(key), error);
  if (cuda::cache_folder().empty() || error || size < key.size() || size > 1U << 20) return {};
  std::string entry(size, '\0');
  std::ifstream(path_of(key), std::ios::binary).read(entry.data(), std::ssize(entry));

  std::vector<int> ranks;
  std::istringstream numbers(entry.substr(key.size()));
  for (int rank = 0; numbers >> rank;) ranks.push_back(rank);
  // One comparison checks the version, the stamp, the graph and the fingerprint.
  return pack(key, ranks) == entry ? ranks : std::vector<int>{};
}

void remember_tuning(std::uint64_t graph, std::string_view stamp, const std::vector<int>& ranks) {
  if (cuda::cache_folder().empty()) return;
  std::error_code ignored;
  std::filesystem::create_directories(cuda::cache_folder(), ignored);
  const std::string key = key_of(graph, stamp);
  write_atomically(path_of(key), pack(key, ranks));
}

}  // namespace spotweld::api
