// The host's side of kernels/pooling.cuh and kernels/portable.cuh.
#pragma once

#include <functional>

#include "cuda/program.hpp"

namespace spotweld::cuda {

struct CoreCode {
  std::string name = "pointwise";
  std::string header = "streaming.cuh";
  std::string definitions;  ///< What the type needs.
  std::string type = "NoCore";
  std::function<void(Arguments&)> pack = [](Arguments& arguments) { arguments.add(int64_t{0}); };
};

CoreCode core_code(const Context& context, const Kernel& kernel, int width);

/// The height and width of the patch of pixels that a thread takes at once, if the core has such patches.
std::optional<std::array<int64_t, 2>> patch_of(const Kernel& kernel);

/// The pixels that one group of a portable weight gradient sums.
int64_t pixels_per_group(const Context& context, const Kernel& kernel);

}  // namespace spotweld::cuda
