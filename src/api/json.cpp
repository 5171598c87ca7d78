#include "api/json.hpp"

#include "api/record.hpp"
#include "base/math.hpp"

namespace spotweld::api::json {
namespace {

constexpr int kMaxDepth = 64;
constexpr int kMaxValues = 64 * kMaxOps;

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

}  // namespace

std::string quote(const std::string& text) {
  try {
    return Json(text).dump();
  } catch (const Json::exception&) {
    fail("save: a name is not valid UTF-8");
  }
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

void allow_only(const Json& object, std::initializer_list<std::string_view> keys) {
  for (const auto& item : object.items()) {
    check(contains(keys, item.key()), "it is damaged: \"{}\" is none of {}", item.key(), fmt::join(keys, ", "));
  }
}

}  // namespace spotweld::api::json
