#include "api/record.hpp"

#include <limits>

#include "base/check.hpp"
#include "base/fingerprint.hpp"

namespace spotweld::api {
namespace {

template <class T>
const T& get(const Record& record, std::string_view key, std::string_view kind) {
  const auto found = record.attributes.find(key);
  check(found != record.attributes.end(), "{}: \"{}\" is missing", record.op, key);
  check(std::holds_alternative<T>(found->second), "{}: \"{}\" must be {}", record.op, key, kind);
  return std::get<T>(found->second);
}

std::string spell(const Attribute& attribute) {
  if (const auto* number = std::get_if<double>(&attribute)) return fmt::format("{:.17g}", *number);
  return std::visit([](const auto& value) { return fmt::format("{}", value); }, attribute);
}

}  // namespace

bool Record::flag(std::string_view key) const { return get<bool>(*this, key, "true or false"); }
std::int64_t Record::integer(std::string_view key) const { return get<std::int64_t>(*this, key, "an integer"); }
const std::string& Record::text(std::string_view key) const { return get<std::string>(*this, key, "a string"); }
const Integers& Record::integers(std::string_view key) const { return get<Integers>(*this, key, "a list of integers"); }

double Record::number(std::string_view key) const {
  if (const auto found = attributes.find(key); found != attributes.end()) {
    if (const auto* whole = std::get_if<std::int64_t>(&found->second)) return static_cast<double>(*whole);
    // JSON has no numbers for these.
    const std::string spelling = spell(found->second);
    if (spelling == "inf") return std::numeric_limits<double>::infinity();
    if (spelling == "-inf") return -std::numeric_limits<double>::infinity();
    if (spelling == "nan" || spelling == "-nan") return std::numeric_limits<double>::quiet_NaN();
  }
  return get<double>(*this, key, "a number");
}

std::string to_string(const Record& record) {
  std::vector<std::string> parts;
  parts.reserve(record.operands.size() + record.attributes.size());
  for (const int operand : record.operands) parts.push_back(fmt::format("%{}", operand));
  for (const auto& [key, attribute] : record.attributes) parts.push_back(key + "=" + spell(attribute));
  return fmt::format("{}({})", record.op, fmt::join(parts, ", "));
}

std::uint64_t checksum(std::span<const Record> records) {
  std::string text;
  for (const Record& record : records) text += to_string(record) + "\n";
  return fingerprint(text);
}

}  // namespace spotweld::api
