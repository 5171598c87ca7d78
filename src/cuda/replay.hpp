#pragma once

#include <functional>
#include <list>
#include <memory>
#include <vector>

#include "planner/executable.hpp"

namespace spotweld::cuda {

/// Launching hundreds of kernels can take a slow host longer than they take the GPU. A caching allocator hands out
/// the same addresses step after step, so a segment that keeps seeing them is recorded as a CUDA graph and replayed.
/// Not thread safe, and it needs a `Device::Scope`.
class Replays {
 public:
  /// `enqueue` launches the segment's kernels on the stream that it is given.
  void run(const Memory& memory, void* stream, const std::function<void(void*)>& enqueue);

 private:
  struct Entry {
    std::vector<void*> addresses;
    int calls = 0;
    std::shared_ptr<void> graph;
  };

  std::list<Entry> entries_;  // The most recent first.
  int calls_to_record_ = 3;
};

}  // namespace spotweld::cuda
