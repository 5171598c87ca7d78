// A plan with weights is two files: the JSON, and a safetensors file that it names. docs/export.md defines them.
#pragma once

#include <memory>

#include "api/file.hpp"
#include "api/weights.hpp"

namespace spotweld::api {

/// Without the name of a file.
StoredWeights describe_weights(const Weights& weights);

/// Replaces both files, or neither.
void write_with_weights(const std::filesystem::path& path, File file, const Weights& weights);

/// The weights of the `file` that was read from `path`. Null if it has none.
std::shared_ptr<const Weights> load_weights(const std::filesystem::path& path, File& file);
/// The same, from memory.
std::shared_ptr<const Weights> parse_weights(std::string_view safetensors, File& file);

}  // namespace spotweld::api
