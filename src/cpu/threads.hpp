#pragma once

#include <cstdint>
#include <functional>

namespace spotweld::cpu {

/// Calls `task(0)` to `task(count - 1)` in any order, on the calling thread and the pool's. Rethrows a task's
/// exception.
void parallel_for(std::int64_t count, const std::function<void(std::int64_t)>& task);

}  // namespace spotweld::cpu
