// Reads JSON that may be damaged. An error completes a sentence about its file.
#pragma once

#include <limits>
#include <nlohmann/json.hpp>

#include "base/check.hpp"

namespace spotweld::api::json {

using Json = nlohmann::json;

constexpr std::size_t kMaxBytes = 256U << 20;

std::string quote(const std::string& text);

Json parse(std::string_view text);

const Json& member(const Json& object, const char* key, Json::value_t type);
inline const Json& array(const Json& object, const char* key) { return member(object, key, Json::value_t::array); }
inline std::string text(const Json& object, const char* key) { return member(object, key, Json::value_t::string); }

/// Otherwise damage to the name of an optional member would pass.
void allow_only(const Json& object, std::initializer_list<std::string_view> keys);

template <class T>
T to_integer(const Json& json, std::string_view key, T lowest = 0) {
  const bool fits = json.is_number_unsigned()
                        ? json.get<std::uint64_t>() <= static_cast<std::uint64_t>(std::numeric_limits<T>::max())
                        : json.is_number_integer() && json.get<std::int64_t>() >= lowest;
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

}  // namespace spotweld::api::json
