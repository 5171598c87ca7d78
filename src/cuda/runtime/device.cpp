#include "cuda/runtime/device.hpp"

#include <map>
#include <mutex>

#include "cuda/kernels/tiles.cuh"
#include "cuda/runtime/driver.hpp"

namespace spotweld::cuda {

struct LoadedKernel {
  void* handle = nullptr;
  int shared_bytes = 0;
};

struct Device::State {
  int device = 0;
  void* context = nullptr;  ///< The primary one.
  std::mutex mutex;
  std::map<std::pair<std::shared_ptr<const Binary>, std::string>, LoadedKernel> kernels;
};

Device& Device::get(int ordinal) {
  static std::mutex mutex;
  // Never destroyed, as other threads may still launch while the process exits.
  static auto& devices = *new std::map<int, Device>;
  const std::scoped_lock lock(mutex);
  if (const auto found = devices.find(ordinal); found != devices.end()) return found->second;
  return devices.emplace(ordinal, Device(ordinal)).first->second;
}

int Device::current() {
  int device = 0;
  return driver().cuCtxGetDevice(&device) == Status::Success ? device : 0;
}

Device::Device(int ordinal) : state_(std::make_shared<State>()) {
  const Driver& api = driver();
  int count = 0;
  api.require(api.cuDeviceGetCount(&count), "count the GPUs");
  check(0 <= ordinal && ordinal < count, "cuda: there is no GPU {}; the driver sees {}", ordinal, count);

  int& device = state_->device;
  api.require(api.cuDeviceGet(&device, ordinal), "open GPU {}", ordinal);
  const auto query = [&](DeviceAttribute attribute) {
    int value = 0;
    api.require(api.cuDeviceGetAttribute(&value, attribute, device), "query GPU {}", ordinal);
    return value;
  };
  hardware_ = describe(10 * query(DeviceAttribute::Major) + query(DeviceAttribute::Minor),
                       query(DeviceAttribute::Multiprocessors));
  hardware_.shared_bytes = query(DeviceAttribute::SharedBytesOptIn);
  check(hardware_.capability >= kOldestCapability, "cuda: GPU {} is sm_{}; Spotweld needs sm_{} or later", ordinal,
        hardware_.capability, kOldestCapability);
  // The caller may capture any launch, so this too depends on what graphs can hold.
  launches_early_ = hardware_.has_dependent_launch() && api.cuGraphAddDependencies_v2 != nullptr;
  api.require(api.cuDevicePrimaryCtxRetain(&state_->context, device), "create a context on GPU {}", ordinal);
}

Device::Scope::Scope(const Device& device) {
  const Driver& api = driver();
  api.require(api.cuCtxGetCurrent(&previous_), "read the current context");
  // Each context has a default stream of its own, so in another we would not queue behind the caller's work.
  int current = -1;
  switched_ = previous_ != device.state_->context &&
              (api.cuCtxGetDevice(&current) != Status::Success || current != device.state_->device);
  if (switched_) api.require(api.cuCtxSetCurrent(device.state_->context), "switch contexts");
}

Device::Scope::~Scope() {
  if (switched_) driver().cuCtxSetCurrent(previous_);
}

Function Device::load(const std::shared_ptr<const Binary>& binary, const std::string& name, int shared_bytes) {
  const Driver& api = driver();
  const RelaxedCapture relaxed;
  const std::scoped_lock lock(state_->mutex);
  auto& [key, kernel] = *state_->kernels.try_emplace({binary, name}).first;
  if (kernel.handle == nullptr) {
    // Unlike a module's function, a library's kernel runs in any context.
    void* library = nullptr;
    void* handle = nullptr;
    void* loaded = nullptr;
    const auto require = [&](Status status) {
      api.require(status, "load {} into a driver for CUDA {}", name, api.version / 1000);
    };
    require(api.cuLibraryLoadData(&library, binary->cubin.data(), nullptr, nullptr, 0, nullptr, nullptr, 0));
    require(api.cuLibraryGetKernel(&handle, library, name.c_str()));
    require(api.cuKernelGetFunction(&loaded, handle));  // Or the first launch would load it, and might fail halfway.
    kernel.handle = handle;
  }
  // Plans share kernels, so the limit only ever grows.
  if (shared_bytes > kernel.shared_bytes) {
    api.require(
        api.cuKernelSetAttribute(FunctionAttribute::MaxDynamicSharedBytes, shared_bytes, kernel.handle, state_->device),
        "give {} {} bytes of shared memory", name, shared_bytes);
    kernel.shared_bytes = shared_bytes;
  }
  return {kernel.handle, key.second.c_str()};
}

void Device::launch(const Call& call, void* stream) const {
  const Driver& api = driver();
  auto [function, shape, arguments] = call;
  std::array attributes{LaunchAttribute{LaunchAttributeId::Cooperative, {shape.cooperative ? 1 : 0}},
                        LaunchAttribute{LaunchAttributeId::ProgrammaticStreamSerialization, {1}}};
  const LaunchConfig config{.grid = {shape.blocks, 1, 1},
                            .block = {shape.threads, 1, 1},
                            .shared_bytes = shape.shared_bytes,
                            .stream = stream,
                            .attributes = attributes.data(),
                            .attribute_count = launches_early_ && shape.may_start_early ? 2 : 1};
  // A green context, or MPS, has only some multiprocessors. A capture would not survive the failed launch, so ask.
  Status status = Status::CooperativeLaunchTooLarge;
  if (!shape.cooperative || is_primary(stream))
    status = api.cuLaunchKernelEx(&config, function.handle, &arguments, nullptr);
  if (status == Status::CooperativeLaunchTooLarge) {
    attributes[0].value[0] = 0;
    Halves& halves = *static_cast<Halves*>(arguments);
    halves = Halves::kBeforeBarrier;
    status = api.cuLaunchKernelEx(&config, function.handle, &arguments, nullptr);
    halves = Halves::kAfterBarrier;
    if (status == Status::Success) status = api.cuLaunchKernelEx(&config, function.handle, &arguments, nullptr);
    halves = Halves::kBoth;
  }
  api.require(status, "launch {} with {} blocks of {} threads and {} bytes of shared memory", function.name,
              shape.blocks, shape.threads, shape.shared_bytes);
}

std::shared_ptr<void> Device::make_graph(std::span<const Call> calls) const {
  const Driver& api = driver();
  const RelaxedCapture relaxed;
  void* graph = nullptr;
  if (api.cuGraphCreate(&graph, 0) != Status::Success) return nullptr;
  const Owned owner(graph, api.cuGraphDestroy);

  void* previous = nullptr;
  for (auto [function, shape, arguments] : calls) {
    const KernelNode kernel{.grid = {shape.blocks, 1, 1},
                            .block = {shape.threads, 1, 1},
                            .shared_bytes = shape.shared_bytes,
                            .parameters = &arguments,
                            .kernel = function.handle,
                            .context = state_->context};
    const LaunchAttribute cooperative{LaunchAttributeId::Cooperative, {1}};
    const bool is_early = launches_early_ && shape.may_start_early && previous != nullptr;
    void* node = nullptr;
    Status status = api.cuGraphAddKernelNode_v2(&node, graph, &previous, previous && !is_early ? 1 : 0, &kernel);
    if (status == Status::Success && shape.cooperative)
      status = api.cuGraphKernelNodeSetAttribute(node, cooperative.id, &cooperative.value);
    if (status == Status::Success && is_early)
      status = api.cuGraphAddDependencies_v2(graph, &previous, &node, &kProgrammaticEdge, 1);
    if (status != Status::Success) return nullptr;
    previous = node;
  }

  void* executable = nullptr;
  if (api.cuGraphInstantiateWithFlags(&executable, graph, 0) != Status::Success) return nullptr;
  return {executable, [&api](void* done) {
            const RelaxedCapture guard;
            api.cuGraphExecDestroy(done);
          }};
}

bool Device::is_primary(void* stream) const {
  void* context = nullptr;
  return driver().cuStreamGetCtx(stream, &context) == Status::Success && context == state_->context;
}

bool Device::takes_graphs(void* stream) const {
  int is_capturing = 0;
  // Its nodes belong to the primary context, and would leave a green context's share of the GPU.
  return driver().cuStreamIsCapturing(stream, &is_capturing) == Status::Success && is_capturing == 0 &&
         is_primary(stream);
}

}  // namespace spotweld::cuda
