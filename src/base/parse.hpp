#pragma once

#include <charconv>
#include <optional>
#include <string_view>

namespace spotweld {

/// Nothing unless the whole text is a value of the type.
template <class Integer>
std::optional<Integer> parse_integer(std::string_view text, int base = 10) {
  Integer value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value, base);
  return error == std::errc{} && end == text.data() + text.size() ? std::optional(value) : std::nullopt;
}

}  // namespace spotweld
