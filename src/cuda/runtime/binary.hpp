#pragma once

#include <string>

namespace spotweld::cuda {

struct Binary {
  std::string cubin;
  int registers = 0;
  int local_bytes = 0;  ///< Stack frame and spills, per thread.
  std::string log;      ///< The compiler's warnings and the report of ptxas.
};

}  // namespace spotweld::cuda
