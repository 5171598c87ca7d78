#include "api/file.hpp"

#include <array>
#include <cmath>
#include <limits>

#include "api/base64.hpp"
#include "api/json.hpp"
#include "api/lowering.hpp"
#include "base/check.hpp"
#include "base/files.hpp"
#include "base/fingerprint.hpp"
#include "base/math.hpp"
#include "base/parse.hpp"

namespace spotweld::api {
namespace {

using json::Json;
using json::kMaxBytes;

constexpr int kFormatVersion = 2;

std::uint64_t checksum(const StoredKernel& kernel) {
  return fingerprint(fmt::format("{:016x}", kernel.digest) + kernel.binary.cubin);
}

// Writing. An op or a kernel takes one line, so that files read and diff well.

std::string to_json(const Attribute& attribute) {
  if (const auto* text = std::get_if<std::string>(&attribute)) return json::quote(*text);
  if (const auto* number = std::get_if<double>(&attribute)) {
    return std::isfinite(*number) ? Json(*number).dump() : fmt::format("\"{}\"", *number);
  }
  return std::visit([](const auto& value) { return fmt::format("{}", value); }, attribute);
}

std::string to_json(const Record& record) {
  std::string text = fmt::format(R"({{"op": "{}", "operands": {})", record.op, record.operands);
  for (const auto& [key, attribute] : record.attributes) text += fmt::format(", \"{}\": {}", key, to_json(attribute));
  return text + "}";
}

std::string to_json(const std::string& name) { return json::quote(name); }

std::string to_json(const StoredKernel& kernel) {
  return fmt::format(
      R"({{"name": "{}", "source": "{:016x}", "registers": {}, "local_bytes": {}, "checksum": "{:016x}", "cubin": "{}"}})",
      kernel.name, kernel.digest, kernel.binary.registers, kernel.binary.local_bytes, checksum(kernel),
      base64::encode(kernel.binary.cubin));
}

template <class T>
std::string to_lines(const std::vector<T>& items) {
  std::string text;
  for (const T& item : items) text += (text.empty() ? "\n      " : ",\n      ") + to_json(item);
  return "[" + text + (items.empty() ? "]" : "\n    ]");
}

// Reading.

std::uint64_t hexadecimal(const Json& object, const char* key) {
  const auto value = parse_integer<std::uint64_t>(json::text(object, key), 16);
  check(value.has_value(), "it is damaged: \"{}\" is not hexadecimal", key);
  return *value;
}

Attribute read_attribute(const Json& json, std::string_view key) {
  constexpr int64_t kLowest = std::numeric_limits<int64_t>::min();
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number_float()) return json.get<double>();
  if (json.is_string()) return json.get<std::string>();
  if (json.is_array()) return json::to_integers(json, key, kLowest);
  return json::to_integer(json, key, kLowest);
}

std::vector<Record> read_graph(const Json& graph) {
  json::allow_only(graph, {"checksum", "ops"});
  const Json& ops = json::array(graph, "ops");
  check(ops.size() <= kMaxOps, "it has {} ops, above the limit of {}", ops.size(), kMaxOps);
  std::vector<Record> records;
  for (const Json& op : ops) {
    Record record{json::text(op, "op"), json::to_integers<int>(json::array(op, "operands"), "operands")};
    for (const auto& item : op.items()) {
      if (item.key() == "op" || item.key() == "operands") continue;
      record.attributes[item.key()] = read_attribute(item.value(), item.key());
    }
    records.push_back(std::move(record));
  }
  check(!graph.contains("checksum") || hexadecimal(graph, "checksum") == api::checksum(records),
        "it is damaged: the graph does not match its checksum");
  return records;
}

StoredKernel read_kernel(const Json& json) {
  StoredKernel kernel{json::text(json, "name"),
                      hexadecimal(json, "source"),
                      {.cubin = base64::decode(json::text(json, "cubin")).value_or(""),
                       .registers = json::integer<int>(json, "registers"),
                       .local_bytes = json::integer<int>(json, "local_bytes")}};
  check(hexadecimal(json, "checksum") == checksum(kernel), "it is damaged: kernel {} does not match its checksum",
        kernel.name);
  return kernel;
}

StoredPlan read_plan(const Json& json) {
  json::allow_only(json, {"device", "workspace_limit", "built_for", "tuning", "kernels"});
  StoredPlan plan{json::text(json, "device"), json::integer<int64_t>(json, "workspace_limit", -1),
                  json::text(json, "built_for"), json::to_integers<int>(json::array(json, "tuning"), "tuning")};
  for (const Json& kernel : json::array(json, "kernels")) plan.kernels.push_back(read_kernel(kernel));
  return plan;
}

StoredWeights read_weights(const Json& json) {
  json::allow_only(json, {"file", "checksum", "inputs"});
  StoredWeights weights{json::text(json, "file")};
  check(weights.file.find_first_of({'/', '\0'}) == std::string::npos,
        R"(it is damaged: "file" must be a name without a folder)");
  if (json.contains("checksum")) weights.checksum = hexadecimal(json, "checksum");
  for (const Json& name : json::array(json, "inputs")) {
    check(name.is_string(), R"(it is damaged: "inputs" must be a list of names)");
    weights.inputs.push_back(name);
  }
  return weights;
}

}  // namespace

std::string to_json(const File& file) {
  std::string json =
      fmt::format(R"({{
  "format": "spotweld",
  "version": {},
  "graph": {{
    "checksum": "{:016x}",
    "ops": {}
  }})",
                  file.weights ? 2 : format_version(file.records), checksum(file.records), to_lines(file.records));
  if (const auto& weights = file.weights) {
    json += fmt::format(R"(,
  "weights": {{
    "file": {},
    "checksum": "{:016x}",
    "inputs": {}
  }})",
                        to_json(weights->file), weights->checksum.value(), to_lines(weights->inputs));
  }
  if (const auto& plan = file.plan) {
    json += fmt::format(R"(,
  "plan": {{
    "device": "{}",
    "workspace_limit": {},
    "built_for": "{}",
    "tuning": {},
    "kernels": {}
  }})",
                        plan->device, plan->workspace_limit, plan->stamp, plan->choices, to_lines(plan->kernels));
  }
  return json + "\n}\n";
}

File from_json(std::string_view json) {
  const Json root = json::parse(json);
  check(root.contains("format") && root["format"] == "spotweld", "it is not a Spotweld graph or plan");
  const int version = json::integer<int>(root, "version");
  check(version <= kFormatVersion, "its version is {}, newer than this release's {}", version, kFormatVersion);
  check(version > 0, "it is damaged: there is no version 0");
  json::allow_only(root, {"format", "version", "graph", "weights", "plan"});
  File file{read_graph(json::member(root, "graph", Json::value_t::object))};
  if (root.contains("plan")) file.plan = read_plan(json::member(root, "plan", Json::value_t::object));
  if (root.contains("weights")) file.weights = read_weights(json::member(root, "weights", Json::value_t::object));
  return file;
}

void write_file(const std::filesystem::path& path, const File& file) {
  const std::string json = to_json(file);
  check(json.size() <= kMaxBytes, "save {}: {} bytes are above the limit of {} MB", path.string(), json.size(),
        kMaxBytes >> 20);
  const std::error_code error = write_atomically(path, json, /*is_durable=*/file.weights.has_value());
  check(!error, "save {}: {}", path.string(), error.message());
}

File read_file(const std::filesystem::path& path) {
  std::error_code unknown;
  const std::uintmax_t size = std::filesystem::file_size(path, unknown);
  check(unknown || size <= kMaxBytes, "it is larger than the limit of {} MB", kMaxBytes >> 20);
  // A pipe has no size, so the limit bounds the loop too.
  std::ifstream stream(path, std::ios::binary);
  std::string json;
  for (std::array<char, 1 << 16> block{}; stream && json.size() <= kMaxBytes;) {
    json.append(block.data(), stream.read(block.data(), block.size()).gcount());
  }
  check(stream || stream.eof(), "cannot read it: {}", std::generic_category().message(errno));
  return from_json(json);
}

}  // namespace spotweld::api
