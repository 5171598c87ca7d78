#include "cuda/replay.hpp"

#include "cuda/driver.hpp"

namespace spotweld::cuda {
namespace {

bool is_capturing(void* stream) {
  int state = 0;
  return driver().cuStreamIsCapturing(stream, &state) != Status::Success || state != 0;
}

std::shared_ptr<void> record(const std::function<void(void*)>& enqueue) {
  constexpr unsigned kNonBlocking = 1;
  const Driver& api = driver();
  const RelaxedCapture relaxed;
  void* stream = nullptr;
  api.require(api.cuStreamCreate(&stream, kNonBlocking), "create a stream");
  const std::unique_ptr<void, Status (*)(void*)> stream_owner(stream, api.cuStreamDestroy_v2);

  void* graph = nullptr;
  api.require(api.cuStreamBeginCapture_v2(stream, CaptureMode::Relaxed), "start recording a graph");
  enqueue(stream);
  api.require(api.cuStreamEndCapture(stream, &graph), "record a graph");
  const std::unique_ptr<void, Status (*)(void*)> graph_owner(graph, api.cuGraphDestroy);

  // Without memory for the graph, the kernels can still be launched one by one.
  void* executable = nullptr;
  if (api.cuGraphInstantiateWithFlags(&executable, graph, 0) != Status::Success) return nullptr;
  return {executable, [&api](void* done) {
            const RelaxedCapture guard;
            api.cuGraphExecDestroy(done);
          }};
}

}  // namespace

void Replays::run(const Memory& memory, void* stream, const std::function<void(void*)>& enqueue) {
  constexpr int kMaxEntries = 8;
  constexpr int kMaxCallsToRecord = 1 << 20;
  if (is_capturing(stream)) return enqueue(stream);

  std::vector<void*> addresses(memory.externals.begin(), memory.externals.end());
  addresses.insert(addresses.end(), {memory.saved, memory.workspace});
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
    entry.graph = record(enqueue);
  }
  if (!entry.graph) return enqueue(stream);
  driver().require(driver().cuGraphLaunch(entry.graph.get(), stream), "replay a graph");
}

}  // namespace spotweld::cuda
