#include "cuda/engine.hpp"

#include "base/check.hpp"

namespace spotweld::cuda {
std::unique_ptr<Executable> make_executable(Plan, const Hardware&, Device*) { fail("cuda: no engine"); }
}  // namespace spotweld::cuda
