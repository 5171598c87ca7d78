#include "api/weights_file.hpp"

#include "base/check.hpp"
#include "base/files.hpp"

namespace spotweld::api {
namespace {

/// Other weights get another name, so writing them spoils nothing, and replacing the JSON switches both at once.
std::filesystem::path weights_path(const std::filesystem::path& path, std::uint64_t checksum) {
  return fmt::format("{}.{:016x}.safetensors", path.string(), checksum);
}

/// The weights that an earlier save to this path has written. Any that it names otherwise are not ours to remove.
std::optional<std::filesystem::path> saved_weights(const std::filesystem::path& path) {
  if (std::error_code ignored; !std::filesystem::is_regular_file(path, ignored)) return {};
  try {
    const std::optional<StoredWeights> stored = read_file(path).weights;
    if (!stored || !stored->checksum) return {};
    const std::filesystem::path own = weights_path(path, *stored->checksum);
    return own.filename() == stored->file ? std::optional(own) : std::nullopt;
  } catch (const Error&) {
    return {};
  }
}

std::string read_bytes(const std::filesystem::path& path) {
  std::error_code error;
  const std::uintmax_t size = std::filesystem::file_size(path, error);
  check(!error, "cannot read it: {}", error.message());
  std::ifstream stream(path, std::ios::binary);
  std::string bytes(size, '\0');
  stream.read(bytes.data(), static_cast<std::streamsize>(size));
  check(stream || stream.eof(), "cannot read it: {}", std::generic_category().message(errno));
  bytes.resize(stream.gcount());
  return bytes;
}

}  // namespace

StoredWeights describe_weights(const Weights& weights) {
  StoredWeights stored{.checksum = checksum(weights)};
  for (const auto& [name, weight] : weights) stored.inputs.push_back(name);
  return stored;
}

void write_with_weights(const std::filesystem::path& path, File file, const Weights& weights) {
  StoredWeights& stored = file.weights.value();
  const std::filesystem::path own = weights_path(path, stored.checksum.value());
  const std::optional<std::filesystem::path> old = saved_weights(path);
  stored.file = own.filename();

  std::error_code ignored;
  const bool is_new = !std::filesystem::exists(own, ignored);
  const std::error_code error = write_atomically(own, to_safetensors(weights), /*is_durable=*/true);
  check(!error, "save {}: {}", own.string(), error.message());
  try {
    write_file(path, file);
  } catch (const Error&) {
    if (is_new) std::filesystem::remove(own, ignored);
    throw;
  }
  if (old && *old != own) std::filesystem::remove(*old, ignored);
}

std::shared_ptr<const Weights> load_weights(const std::filesystem::path& path, File& file) {
  if (!file.weights) return nullptr;
  const std::filesystem::path own = path.parent_path() / file.weights->file;
  try {
    return parse_weights(read_bytes(own), file);
  } catch (const Error& error) {
    fail("its weights, {}: {}", own.string(), error.what());
  }
}

std::shared_ptr<const Weights> parse_weights(std::string_view safetensors, File& file) {
  if (!file.weights) return nullptr;
  auto weights = std::make_shared<const Weights>(from_safetensors(safetensors, file.weights->inputs));
  lay_out_weights(file.records, *weights);
  check(!file.weights->checksum || file.weights->checksum == checksum(*weights),
        "they do not match the plan's checksum: they are damaged, or another plan's");
  return weights;
}

}  // namespace spotweld::api
