#include "api/weights.hpp"

#include <array>
#include <bit>
#include <cstring>
#include <set>

#include "api/json.hpp"
#include "api/ops.hpp"
#include "base/fingerprint.hpp"

namespace spotweld::api {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors is little-endian");

/// In the order of `DType`.
constexpr std::array<std::string_view, 11> kSafetensorsTypes{"BOOL",    "U8",  "I8",   "I32", "I64", "F8_E4M3",
                                                             "F8_E5M2", "F16", "BF16", "F32", "F64"};
static_assert(length(kSafetensorsTypes) == static_cast<int>(DType::Float64) + 1);

/// A file starts with the length of its header.
using HeaderLength = std::uint64_t;

/// Where a tensor begins and ends, behind the header.
std::array<std::uint64_t, 2> read_offsets(const json::Json& tensor) {
  const auto offsets = json::to_integers<int64_t>(json::array(tensor, "data_offsets"), "data_offsets");
  check(offsets.size() == 2 && offsets[0] <= offsets[1], R"(it is damaged: "data_offsets" is no range)");
  return {static_cast<std::uint64_t>(offsets[0]), static_cast<std::uint64_t>(offsets[1])};
}

/// The format has the tensors cover the data without gaps or overlaps.
void check_offsets(const json::Json& header, std::size_t bytes) {
  std::multiset<std::array<std::uint64_t, 2>> ranges;
  for (const auto& item : header.items()) {
    if (item.key() != "__metadata__") ranges.insert(read_offsets(item.value()));
  }
  std::uint64_t covered = 0;
  for (const auto& [begin, end] : ranges) {
    check(begin == covered, "it is damaged: its tensors overlap or leave a gap");
    covered = end;
  }
  check(covered <= bytes, "it is cut off: its tensors need {} more bytes", covered - bytes);
  check(covered == bytes, "it is damaged: {} bytes follow its last tensor", bytes - covered);
}

}  // namespace

Weight make_weight(std::string_view name, DType dtype, const Shape& shape, std::string_view bytes) {
  check_shape(name, shape, kMaxElements);
  const int64_t expected = elements(shape) * size_of(dtype);
  check(std::cmp_equal(bytes.size(), expected), "{} must have {} bytes as {}{}, got {}", name, expected,
        core::name(dtype), shape, bytes.size());
  return {dtype, shape, std::string(bytes)};
}

void lay_out_weights(std::vector<Record>& records, const Weights& weights) {
  std::set<std::string_view> found;
  for (Record& record : records) {
    const auto named = record.op == "input" ? weights.find(record.text("name")) : weights.end();
    if (named == weights.end()) continue;
    const auto& [input, weight] = *named;
    check(record.text("dtype") == name(weight.dtype) && record.integers("shape") == weight.shape,
          "{} must be {}{}, got {}{}", input, record.text("dtype"), record.integers("shape"), name(weight.dtype),
          weight.shape);
    record.attributes["strides"] = dense_strides(weight.shape);
    record.attributes.erase("aligned");
    found.insert(input);
  }
  for (const auto& [input, weight] : weights) check(found.contains(input), "the graph has no input named {}", input);
}

std::uint64_t checksum(const Weights& weights) {
  std::string text;
  for (const auto& [input, weight] : weights) text += fmt::format("{} {:016x}\n", input, fingerprint(weight.bytes));
  return fingerprint(text);
}

std::string to_safetensors(const Weights& weights) {
  // With the widest types first, each tensor is aligned for a reader that maps the file.
  std::vector<const Weights::value_type*> order;
  for (const auto& entry : weights) order.push_back(&entry);
  std::ranges::stable_sort(order, std::greater{}, [](const auto* entry) { return size_of(entry->second.dtype); });

  std::vector<std::string> entries;
  std::size_t end = 0;
  for (const auto* entry : order) {
    check(entry->first != "__metadata__", "save: safetensors keeps the name __metadata__, so no weight can have it");
    const auto& [dtype, shape, bytes] = entry->second;
    const std::size_t begin = std::exchange(end, end + bytes.size());
    entries.push_back(fmt::format(R"({}: {{"dtype": "{}", "shape": {}, "data_offsets": [{}, {}]}})",
                                  json::quote(entry->first), kSafetensorsTypes[static_cast<int>(dtype)], shape, begin,
                                  end));
  }
  std::string header = fmt::format("{{{}}}", fmt::join(entries, ", "));
  header.resize(round_up(length(header), sizeof(HeaderLength)), ' ');

  const auto prefix = std::bit_cast<std::array<char, sizeof(HeaderLength)>>(HeaderLength{header.size()});
  std::string file = std::string(prefix.begin(), prefix.end()) + header;
  file.reserve(file.size() + end);
  for (const auto* entry : order) file += entry->second.bytes;
  return file;
}

Weights from_safetensors(std::string_view bytes, std::span<const std::string> names) {
  HeaderLength size = 0;
  check(bytes.size() > sizeof(size), "it is cut off after {} bytes", bytes.size());
  std::memcpy(&size, bytes.data(), sizeof(size));
  const std::string_view rest = bytes.substr(sizeof(size));
  check(rest.starts_with('{'), "it is not a safetensors file");
  check(size <= rest.size(), "it is cut off after {} bytes", bytes.size());
  const json::Json header = json::parse(rest.substr(0, size));
  const std::string_view data = rest.substr(size);
  check_offsets(header, data.size());

  Weights weights;
  for (const std::string& input : names) {
    check(input != "__metadata__" && header.contains(input), "it has no tensor named {}", input);
    if (weights.contains(input)) continue;
    const json::Json& tensor = header[input];
    const std::string dtype = json::text(tensor, "dtype");
    const int type = position_of(kSafetensorsTypes, dtype);
    check(type < length(kSafetensorsTypes), "{} has the type {}, which Spotweld lacks", input, dtype);
    const Shape shape = json::to_integers<int64_t>(json::array(tensor, "shape"), "shape");
    const auto [begin, end] = read_offsets(tensor);
    weights[input] = make_weight(input, static_cast<DType>(type), shape, data.substr(begin, end - begin));
  }
  return weights;
}

}  // namespace spotweld::api
