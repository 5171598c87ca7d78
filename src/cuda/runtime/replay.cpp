#include "cuda/runtime/replay.hpp"

#include <bit>

namespace spotweld::cuda {

void* Replays::find(const Memory& memory, const Device& device, const std::function<std::vector<Call>()>& bind) {
  constexpr int kMaxEntries = 8;
  constexpr int kMaxCallsToRecord = 1 << 20;

  std::vector<void*> addresses(memory.externals.begin(), memory.externals.end());
  addresses.insert(addresses.end(), {memory.saved, memory.workspace});
  for (const double scalar : memory.scalars) addresses.push_back(std::bit_cast<void*>(scalar));
  if (const auto known = std::ranges::find(entries_, addresses, &Entry::addresses); known != entries_.end()) {
    entries_.splice(entries_.begin(), entries_, known);
  } else {
    entries_.push_front({std::move(addresses)});
  }
  if (length(entries_) > kMaxEntries) {
    // Recording costs several calls' time. Where addresses do not last, it has to become rare.
    if (entries_.back().graph) calls_to_record_ = std::min(2 * calls_to_record_, kMaxCallsToRecord);
    entries_.pop_back();
  }

  Entry& entry = entries_.front();
  if (!entry.graph && ++entry.calls >= calls_to_record_) {
    entry.calls = 0;
    entry.graph = device.make_graph(bind());
  }
  return entry.graph.get();
}

}  // namespace spotweld::cuda
