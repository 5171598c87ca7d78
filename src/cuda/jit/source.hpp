#pragma once

#include <string>
#include <vector>

namespace spotweld::cuda {

struct Header {
  const char* name;
  const char* text;
};

/// Every .cuh file, which cmake/embed_headers.cmake turns into strings.
const std::vector<Header>& kernel_headers();

/// One kernel. Its text may include the headers by their file names.
struct Source {
  std::string name;
  std::string text;
};

}  // namespace spotweld::cuda
