#include "api/file.hpp"

#include <array>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>

#include "api/base64.hpp"
#include "api/ops.hpp"
#include "base/check.hpp"
#include "base/files.hpp"
#include "base/fingerprint.hpp"
#include "base/math.hpp"
#include "base/parse.hpp"

namespace spotweld::api {
namespace {

using Json = nlohmann::json;

constexpr int kFormatVersion = 2;
constexpr std::size_t kMaxBytes = 256U << 20;
constexpr int kMaxDepth = 64;
constexpr int kMaxValues = 64 * kMaxOps;

std::uint64_t checksum(const StoredKernel& kernel) {
  return fingerprint(fmt::format("{:016x}", kernel.digest) + kernel.binary.cubin);
}

// Writing. An op or a kernel takes one line, so that files read and diff well.

std::string quote(const std::string& text) {
  try {
    return Json(text).dump();
  } catch (const Json::exception&) {
    fail("save: a name is not valid UTF-8");
  }
}

std::string to_json(const Attribute& attribute) {
  if (const auto* text = std::get_if<std::string>(&attribute)) return quote(*text);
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

/// Bounds the parser's stack and memory before it starts. Returns whether all that opens also closes.
bool check_limits(std::string_view text) {
  int depth = 0;
  int values = 0;
  bool in_string = false;
  for (std::size_t at = 0; at < text.size(); ++at) {
    const char c = text[at];
    if (c == '"') in_string = !in_string;
    if (c == '\\') ++at;
    if (in_string) continue;
    if (c == ']' || c == '}') --depth;
    if (c == '[' || c == '{') check(++depth <= kMaxDepth, "it nests deeper than the limit of {}", kMaxDepth);
    if (c == ',' || c == '[' || c == '{') {
      check(++values <= kMaxValues, "it has more values than the limit of {} ops allows", kMaxOps);
    }
  }
  return depth <= 0 && !in_string;
}

Json parse(std::string_view text) {
  check(text.size() <= kMaxBytes, "it is larger than the limit of {} MB", kMaxBytes >> 20);
  check(!text.empty(), "it is empty");
  const bool is_closed = check_limits(text);
  try {
    return Json::parse(text);
  } catch (const Json::parse_error& error) {
    check(is_closed || error.byte <= text.size(), "it is cut off after {} bytes", text.size());
    fail("it is damaged: not JSON at byte {}", error.byte);
  } catch (const Json::exception&) {
    fail("it is damaged: a number is out of range");
  }
}

const Json& member(const Json& object, const char* key, Json::value_t type) {
  check(object.contains(key), "it is damaged: \"{}\" is missing", key);
  check(object[key].type() == type, "it is damaged: \"{}\" must be of type {}", key, Json(type).type_name());
  return object[key];
}

const Json& array(const Json& object, const char* key) { return member(object, key, Json::value_t::array); }
std::string text(const Json& object, const char* key) { return member(object, key, Json::value_t::string); }

/// Otherwise damage to the name of an optional member would pass.
void allow_only(const Json& object, std::initializer_list<std::string_view> keys) {
  for (const auto& item : object.items()) {
    check(contains(keys, item.key()), "it is damaged: \"{}\" is none of {}", item.key(), fmt::join(keys, ", "));
  }
}

template <class T>
T to_integer(const Json& json, std::string_view key, T lowest = 0) {
  const bool fits = json.is_number_unsigned()
                        ? json.get<std::uint64_t>() <= static_cast<std::uint64_t>(std::numeric_limits<T>::max())
                        : json.is_number_integer() && json.get<int64_t>() >= lowest;
  check(fits, "it is damaged: \"{}\" has a value that is not an integer in its range", key);
  return json.get<T>();
}

template <class T>
T integer(const Json& object, const char* key, T lowest = 0) {
  check(object.contains(key), "it is damaged: \"{}\" is missing", key);
  return to_integer(object[key], key, lowest);
}

template <class T>
std::vector<T> to_integers(const Json& list, std::string_view key, T lowest = 0) {
  std::vector<T> values;
  for (const Json& item : list) values.push_back(to_integer(item, key, lowest));
  return values;
}

std::uint64_t hexadecimal(const Json& object, const char* key) {
  const auto value = parse_integer<std::uint64_t>(text(object, key), 16);
  check(value.has_value(), "it is damaged: \"{}\" is not hexadecimal", key);
  return *value;
}

Attribute read_attribute(const Json& json, std::string_view key) {
  constexpr int64_t kLowest = std::numeric_limits<int64_t>::min();
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number_float()) return json.get<double>();
  if (json.is_string()) return json.get<std::string>();
  if (json.is_array()) return to_integers(json, key, kLowest);
  return to_integer(json, key, kLowest);
}

std::vector<Record> read_graph(const Json& graph) {
  allow_only(graph, {"checksum", "ops"});
  const Json& ops = array(graph, "ops");
  check(ops.size() <= kMaxOps, "it has {} ops, above the limit of {}", ops.size(), kMaxOps);
  std::vector<Record> records;
  for (const Json& op : ops) {
    Record record{text(op, "op"), to_integers<int>(array(op, "operands"), "operands")};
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
  StoredKernel kernel{text(json, "name"),
                      hexadecimal(json, "source"),
                      {.cubin = base64::decode(text(json, "cubin")).value_or(""),
                       .registers = integer<int>(json, "registers"),
                       .local_bytes = integer<int>(json, "local_bytes")}};
  check(hexadecimal(json, "checksum") == checksum(kernel), "it is damaged: kernel {} does not match its checksum",
        kernel.name);
  return kernel;
}

StoredPlan read_plan(const Json& json) {
  allow_only(json, {"device", "workspace_limit", "built_for", "tuning", "kernels"});
  StoredPlan plan{text(json, "device"), integer<int64_t>(json, "workspace_limit", -1), text(json, "built_for"),
                  to_integers<int>(array(json, "tuning"), "tuning")};
  for (const Json& kernel : array(json, "kernels")) plan.kernels.push_back(read_kernel(kernel));
  return plan;
}

}  // namespace

std::string to_json(const File& file) {
  std::string json = fmt::format(R"({{
  "format": "spotweld",
  "version": {},
  "graph": {{
    "checksum": "{:016x}",
    "ops": {}
  }})",
                                 format_version(file.records), checksum(file.records), to_lines(file.records));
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
  const Json root = parse(json);
  check(root.contains("format") && root["format"] == "spotweld", "it is not a Spotweld graph or plan");
  const int version = integer<int>(root, "version");
  check(version <= kFormatVersion, "its version is {}, newer than this release's {}", version, kFormatVersion);
  check(version > 0, "it is damaged: there is no version 0");
  allow_only(root, {"format", "version", "graph", "plan"});
  File file{read_graph(member(root, "graph", Json::value_t::object))};
  if (root.contains("plan")) file.plan = read_plan(member(root, "plan", Json::value_t::object));
  return file;
}

void write_file(const std::filesystem::path& path, const File& file) {
  const std::string json = to_json(file);
  check(json.size() <= kMaxBytes, "save {}: {} bytes are above the limit of {} MB", path.string(), json.size(),
        kMaxBytes >> 20);
  const std::error_code error = write_atomically(path, json);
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
