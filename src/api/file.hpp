// Graphs and plans as JSON. docs/file_format.md defines the format.
#pragma once

#include <filesystem>
#include <optional>

#include "api/record.hpp"
#include "cuda/runtime/binary.hpp"

namespace spotweld::api {

struct StoredKernel {
  std::string name;
  std::uint64_t digest = 0;  ///< Of its source.
  cuda::Binary binary;
};

struct StoredPlan {
  std::string device;
  std::int64_t workspace_limit = -1;
  std::string stamp;  ///< The release and the GPU that the rest holds for.
  std::vector<int> choices;
  std::vector<StoredKernel> kernels;
};

/// Which inputs are weights, and where their values are.
struct StoredWeights {
  std::string file;  ///< In the same folder.
  std::optional<std::uint64_t> checksum;
  std::vector<std::string> inputs;
};

struct File {
  std::vector<Record> records;
  std::optional<StoredPlan> plan;
  std::optional<StoredWeights> weights;
};

std::string to_json(const File& file);
/// Checks the format, the limits and the checksums. Whether the ops make sense is for `Recording` to say.
File from_json(std::string_view text);

void write_file(const std::filesystem::path& path, const File& file);
File read_file(const std::filesystem::path& path);

}  // namespace spotweld::api
