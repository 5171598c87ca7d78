// The host's side of kernels/pooling.cuh and kernels/portable.cuh.
#pragma once

#include "cuda/codegen/program.hpp"

namespace spotweld::cuda {

struct CoreCode {
  std::string name = "pointwise";
  std::string_view header = "streaming.cuh";
  std::string definitions;  ///< What the type needs.
  std::string type = "NoCore";
  Arguments fields;  ///< The type knows them as `CoreArguments`.
};

CoreCode core_code(const Context& context, const Kernel& kernel, int width);

/// What a thread takes at once, if the core chooses its rows.
struct Patches {
  int64_t count = 0;
  int rows_each = 0;
};
std::optional<Patches> patches_of(const Kernel& kernel);

/// The pixels that one slice of a portable weight gradient sums.
int64_t pixels_per_slice(const Context& context, const Kernel& kernel);

}  // namespace spotweld::cuda
