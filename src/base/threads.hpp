#pragma once

#include <cstdint>
#include <functional>

namespace spotweld {

/// Calls `task(0)` to `task(count - 1)` in any order, on up to `threads` threads: the caller's and the pool's.
/// Rethrows a task's exception.
void run_tasks(int threads, std::int64_t count, const std::function<void(std::int64_t)>& task);

}  // namespace spotweld
