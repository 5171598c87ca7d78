#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <utility>

#include "spotweld/error.hpp"

namespace spotweld {

template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> message, Args&&... args) {
  throw Error(fmt::format(message, std::forward<Args>(args)...));
}

template <class... Args>
void check(bool condition, fmt::format_string<Args...> message, Args&&... args) {
  if (!condition) fail(message, std::forward<Args>(args)...);
}

}  // namespace spotweld
