#include "cuda/engine.hpp"
#include "cuda/launches.hpp"
#include "cuda/runtime/driver.hpp"

namespace spotweld::cuda {
namespace {

/// Filled with a byte that makes an ordinary number of every type: zeros would run faster than real data.
Owned allocate_block(int64_t bytes) {
  const Driver& api = driver();
  void* address = nullptr;
  api.require(api.cuMemAlloc_v2(&address, bytes + 1), "allocate {} bytes for tuning", bytes);
  Owned block(address, api.cuMemFree_v2);
  api.require(api.cuMemsetD8_v2(address, 0x35, bytes), "fill memory for tuning");
  return block;
}

Owned record_event() {
  const Driver& api = driver();
  void* event = nullptr;
  api.require(api.cuEventCreate(&event, 0), "create an event");
  Owned owned(event, api.cuEventDestroy_v2);
  api.require(api.cuEventRecord(event, nullptr), "record an event");
  return owned;
}

/// The best of a few replays, so that neither the host nor a cold start counts.
float milliseconds(const Device& device, const std::vector<Call>& calls) {
  const Driver& api = driver();
  std::vector<Call> repeated;
  for (int i = 0; i < 8; ++i) repeated.insert(repeated.end(), calls.begin(), calls.end());
  const auto graph = device.make_graph(repeated);
  check(graph != nullptr, "autotune: there is no memory for a CUDA graph");
  std::vector<Owned> events;
  for (int i = 0; i < 5; ++i) {
    api.require(api.cuGraphLaunch(graph.get(), nullptr), "replay a graph");
    events.push_back(record_event());
  }
  api.require(api.cuEventSynchronize(events.back().get()), "wait for a kernel");
  std::vector<float> times(events.size() - 1);
  for (int i = 0; i < length(times); ++i) {
    api.require(api.cuEventElapsedTime(&times[i], events[i].get(), events[i + 1].get()), "time a kernel");
  }
  return std::ranges::min(times);
}

int64_t extent_bytes(const Buffer& buffer) {
  int64_t last = 0;
  for (int axis = 0; axis < length(buffer.strides); ++axis) last += (buffer.shape[axis] - 1) * buffer.strides[axis];
  return std::max(buffer.bytes, (last + 1) * size_of(buffer.dtype));
}

}  // namespace

std::vector<int> autotune(const KernelPlan& plan, const Hardware& hardware, Device& device) {
  constexpr int kCandidates = 8;
  constexpr float kWorthwhile = 0.98F;  // Within the noise, the cost model's choice stands.
  const Device::Scope scope(device);
  std::vector<Owned> blocks;
  std::vector<void*> externals(plan.externals);
  for (BufferId id = 0; id < plan.externals; ++id)
    externals[id] = blocks.emplace_back(allocate_block(extent_bytes(plan.buffers[id]))).get();
  const std::vector<double> scalars(plan.scalars.size(), 1);

  std::vector<Selection> variants(kCandidates);
  for (int position = 0; position < kCandidates; ++position)
    variants[position] = select_launches(plan, hardware, {.position = position});
  build(variants, hardware, &device);

  const int steps = length(variants[0].launches);
  std::vector<int> choices(steps);
  std::vector<float> best(steps);
  for (int position = 0; position < kCandidates; ++position) {
    Selection& selection = variants[position];
    const Owned saved = allocate_block(selection.plan.saved_bytes);
    const Owned workspace = allocate_block(selection.workspace_bytes());
    const Memory memory{externals, saved.get(), workspace.get(), scalars};
    for (int step = 0; step < steps; ++step) {
      if (selection.launches[step].candidates <= std::max(position, 1)) continue;
      // A tile also decides how many parts the next step has to merge.
      std::vector calls{selection.bind(step, memory)};
      if (step + 1 < steps && selection.launches[step + 1].candidates == 1)
        calls.push_back(selection.bind(step + 1, memory));
      const float time = milliseconds(device, calls);
      if (position > 0 && time > kWorthwhile * best[step]) continue;
      best[step] = time;
      choices[step] = selection.launches[step].choice;
    }
  }
  return choices;
}

}  // namespace spotweld::cuda
