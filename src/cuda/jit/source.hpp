#pragma once

#include <string>

namespace spotweld::cuda {

/// One kernel. Its text may include the embedded headers of src/cuda/kernels by their file names.
struct Source {
  std::string name;
  std::string text;
};

}  // namespace spotweld::cuda
