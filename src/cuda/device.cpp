#include "cuda/device.hpp"

#include <map>
#include <mutex>

#include "cuda/driver.hpp"

namespace spotweld::cuda {

struct LoadedKernel {
  void* function = nullptr;
  int shared_bytes = 0;
};

struct Device::State {
  void* context = nullptr;
  std::mutex mutex;
  std::map<std::pair<std::shared_ptr<const Binary>, std::string>, LoadedKernel> kernels;
};

std::string Hardware::architecture() const {
  // Only the "a" variant has wgmma.
  return fmt::format("sm_{}{}", capability, capability == 90 ? "a" : "");
}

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

  int device = 0;
  api.require(api.cuDeviceGet(&device, ordinal), "open GPU {}", ordinal);
  const auto query = [&](DeviceAttribute attribute) {
    int value = 0;
    api.require(api.cuDeviceGetAttribute(&value, attribute, device), "query GPU {}", ordinal);
    return value;
  };
  hardware_ = {.capability = 10 * query(DeviceAttribute::Major) + query(DeviceAttribute::Minor),
               .multiprocessors = query(DeviceAttribute::Multiprocessors),
               .shared_bytes = query(DeviceAttribute::SharedBytesOptIn)};
  check(hardware_.capability >= 80, "cuda: GPU {} is sm_{}; Spotweld needs sm_80 or later", ordinal,
        hardware_.capability);
  api.require(api.cuDevicePrimaryCtxRetain(&state_->context, device), "create a context on GPU {}", ordinal);
}

Device::Scope::Scope(const Device& device) {
  const Driver& api = driver();
  api.require(api.cuCtxGetCurrent(&previous_), "read the current context");
  switched_ = previous_ != device.state_->context;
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
  if (kernel.function == nullptr) {
    void* module = nullptr;
    void* function = nullptr;
    api.require(api.cuModuleLoadData(&module, binary->cubin.data()), "load {} into a driver for CUDA {}", name,
                api.version / 1000);
    api.require(api.cuModuleGetFunction(&function, module, name.c_str()), "find {} in its binary", name);
    kernel.function = function;
  }
  // Plans share kernels, so the limit only ever grows.
  if (shared_bytes > kernel.shared_bytes) {
    api.require(api.cuFuncSetAttribute(kernel.function, FunctionAttribute::MaxDynamicSharedBytes, shared_bytes),
                "give {} {} bytes of shared memory", name, shared_bytes);
    kernel.shared_bytes = shared_bytes;
  }
  return {kernel.function, key.second.c_str()};
}

void Device::launch(Function function, const LaunchShape& shape, void* arguments, void* stream, bool early) {
  const Driver& api = driver();
  std::array attributes{LaunchAttribute{LaunchAttributeId::Cooperative, {shape.cooperative ? 1 : 0}},
                        LaunchAttribute{LaunchAttributeId::ProgrammaticStreamSerialization, {1}}};
  const LaunchConfig config{.grid = {shape.blocks, 1, 1},
                            .block = {shape.threads, 1, 1},
                            .shared_bytes = shape.shared_bytes,
                            .stream = stream,
                            .attributes = attributes.data(),
                            .attribute_count = early ? 2 : 1};
  api.require(api.cuLaunchKernelEx(&config, function.handle, &arguments, nullptr),
              "launch {} with {} blocks of {} threads and {} bytes of shared memory", function.name, shape.blocks,
              shape.threads, shape.shared_bytes);
}

}  // namespace spotweld::cuda
