// A public graph is a list of records. It is what a file holds, and what stays the same from release to release.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <variant>
#include <vector>

namespace spotweld::api {

constexpr int kMaxOps = 100'000;

using Integers = std::vector<std::int64_t>;
using Attribute = std::variant<bool, std::int64_t, double, std::string, Integers>;
using Attributes = std::map<std::string, Attribute, std::less<>>;

struct Record {
  std::string op;
  std::vector<int> operands;  ///< Positions of earlier records.
  Attributes attributes;
  std::string label;  ///< Where it came from, for reports. Files leave it out.

  [[nodiscard]] bool has(std::string_view key) const { return attributes.contains(key); }
  /// An optional flag, which is false unless it is given.
  [[nodiscard]] bool is_set(std::string_view key) const { return has(key) && flag(key); }
  // Each throws if the attribute is missing or of another type.
  [[nodiscard]] bool flag(std::string_view key) const;
  [[nodiscard]] std::int64_t integer(std::string_view key) const;
  [[nodiscard]] double number(std::string_view key) const;
  [[nodiscard]] const std::string& text(std::string_view key) const;
  [[nodiscard]] const Integers& integers(std::string_view key) const;
};

/// As in `conv(%0, %1, dilation=[1], groups=1, padding=[1], stride=[1])`.
std::string to_string(const Record& record);

/// Of the content, not of its spelling in a file. Files hold it, so it must never change.
std::uint64_t checksum(std::span<const Record> records);

}  // namespace spotweld::api
