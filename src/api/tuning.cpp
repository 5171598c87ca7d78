#include "api/tuning.hpp"

#include <sstream>

#include "base/check.hpp"
#include "cuda/jit/cache.hpp"

namespace spotweld::api {
namespace {

/// An entry is three lines: this key, the choices, and a fingerprint of both.
std::string key_of(std::uint64_t graph, std::string_view stamp) {
  return fmt::format("spotweld tuning 1; {}; graph {:016x}\n", stamp, graph);
}

std::string pack(const std::string& key, const std::vector<int>& choices) {
  const std::string body = fmt::format("{}{}\n", key, fmt::join(choices, " "));
  return fmt::format("{}#{:016x}\n", body, fingerprint(body));
}

}  // namespace

std::vector<int> recall_tuning(std::uint64_t graph, std::string_view stamp) {
  const std::string key = key_of(graph, stamp);
  const std::string entry = cuda::DiskCache().read_entry(key, "tuning");
  if (!entry.starts_with(key)) return {};

  std::vector<int> choices;
  std::istringstream numbers(entry.substr(key.size()));
  for (int choice = 0; numbers >> choice;) choices.push_back(choice);
  // One comparison checks the version, the stamp, the graph and the fingerprint.
  return pack(key, choices) == entry ? choices : std::vector<int>{};
}

void remember_tuning(std::uint64_t graph, std::string_view stamp, const std::vector<int>& choices) {
  const std::string key = key_of(graph, stamp);
  cuda::DiskCache().write_entry(key, "tuning", pack(key, choices));
}

}  // namespace spotweld::api
