#pragma once

#include <stdexcept>

namespace spotweld {

/// Everything Spotweld throws. The message starts with the op or the part that refused.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace spotweld
