// The header to include.
#pragma once

#include "spotweld/error.hpp"
#include "spotweld/graph.hpp"
#include "spotweld/plan.hpp"
#include "spotweld/version.hpp"

namespace spotweld {

// The library has a private `Graph` and `Tensor` too, so the public ones link under other names.
using namespace api;  // NOLINT(google-build-using-namespace)

}  // namespace spotweld
