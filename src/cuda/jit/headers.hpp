// The device headers of src/cuda/kernels, which cmake/embed_headers.cmake turns into strings.
#pragma once

#include <vector>

namespace spotweld::cuda {

struct Header {
  const char* name;
  const char* text;
};

const std::vector<Header>& kernel_headers();

}  // namespace spotweld::cuda
