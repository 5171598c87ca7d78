#pragma once

#include <functional>
#include <list>
#include <memory>
#include <vector>

#include "cuda/runtime/device.hpp"
#include "plan/executable.hpp"

namespace spotweld::cuda {

/// Launching hundreds of kernels can take a slow host longer than they take the GPU. A caching allocator hands out
/// the same addresses step after step, so a segment that keeps seeing them is recorded as a CUDA graph and replayed.
/// Not thread safe, and it needs a `Device::Scope`.
class Replays {
 public:
  /// The graph for a call, or null while it is not worth one. `bind` gives the segment's launches.
  void* find(const Memory& memory, const Device& device, const std::function<std::vector<Call>()>& bind);

 private:
  struct Entry {
    std::vector<void*> addresses;  ///< And the scalars' bits.
    int calls = 0;
    std::shared_ptr<void> graph;
  };

  std::list<Entry> entries_;  // The most recent first.
  int calls_to_record_ = 3;
};

}  // namespace spotweld::cuda
