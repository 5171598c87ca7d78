#include "api/prepared.hpp"

#include <cstring>
#include <new>

#include "base/check.hpp"
#include "cuda/runtime/driver.hpp"

namespace spotweld::api {
namespace {

// The device's memory. A null `gpu` is the CPU. Otherwise these need a `Device::Scope`, and use the default stream.

void free_on_gpu(const cuda::Device& gpu, void* address) noexcept {
  try {
    const cuda::Device::Scope scope(gpu);
    const cuda::RelaxedCapture relaxed;
    cuda::driver().cuMemFree_v2(address);
  } catch (const Error&) {  // The driver has shut down, and the memory has gone with it.
  }
}

std::shared_ptr<std::byte> new_block(const cuda::Device* gpu, int64_t bytes) {
  constexpr std::align_val_t kAlignment{kBlockAlignment};
  bytes = std::max<int64_t>(bytes, 1);
  if (gpu == nullptr) {
    auto* block = static_cast<std::byte*>(operator new(bytes, kAlignment, std::nothrow));
    check(block != nullptr, "cannot allocate {} bytes for weights", bytes);
    return {block, [](void* address) { operator delete(address, kAlignment); }};
  }
  void* block = nullptr;
  cuda::driver().require(cuda::driver().cuMemAlloc_v2(&block, bytes), "allocate {} bytes for weights", bytes);
  return {static_cast<std::byte*>(block), [gpu](void* address) { free_on_gpu(*gpu, address); }};
}

void upload(const cuda::Device* gpu, void* address, std::string_view bytes) {
  if (gpu == nullptr) {
    std::memcpy(address, bytes.data(), bytes.size());
    return;
  }
  const cuda::Driver& api = cuda::driver();
  static auto* const copy = api.library.function<cuda::Status(void*, const void*, std::size_t)>("cuMemcpyHtoD_v2");
  api.require(copy(address, bytes.data(), bytes.size()), "copy weights to the GPU");
}

void wait_for(const cuda::Device* gpu) {
  if (gpu == nullptr) return;
  const cuda::Driver& api = cuda::driver();
  void* event = nullptr;
  api.require(api.cuEventCreate(&event, 0), "create an event");
  const cuda::Owned owned(event, api.cuEventDestroy_v2);
  api.require(api.cuEventRecord(event, nullptr), "record an event");
  api.require(api.cuEventSynchronize(event), "prepare the weights");
}

}  // namespace

Prepared::Prepared(std::unique_ptr<Executable> preparation, const KernelPlan& call, int arguments,
                   const Weights& weights, const Target& target)
    : preparation_(std::move(preparation)), externals_(call.externals) {
  preparation_->load();
  std::vector<bool> is_kept(call.buffers.size());
  for_each_kernel(call, [&](const Kernel& kernel) {
    for (const BufferId id : reads(kernel)) is_kept[id] = true;
  });
  // The weights that only the preparation reads lie behind its workspace, and are freed with that.
  int64_t scratch_bytes = preparation_->plan().segments[0].workspace_bytes;
  std::vector<int64_t> offsets(call.externals);
  for (BufferId id = arguments; id < call.externals; ++id) {
    int64_t& end = is_kept[id] ? bytes_ : scratch_bytes;
    offsets[id] = std::exchange(end, end + round_up(call.buffers[id].bytes, kBlockAlignment));
  }
  if (target.hardware && target.gpu == nullptr) return;

  std::optional<cuda::Device::Scope> scope;
  if (target.gpu != nullptr) scope.emplace(*target.gpu);
  block_ = new_block(target.gpu, bytes_);
  const std::shared_ptr<std::byte> scratch = new_block(target.gpu, scratch_bytes);
  std::vector<void*> all(call.externals);
  for (BufferId id = arguments; id < call.externals; ++id) {
    all[id] = (is_kept[id] ? block_ : scratch).get() + offsets[id];
    if (is_kept[id]) externals_[id] = all[id];
    if (id < arguments + length(weights)) upload(target.gpu, all[id], weights.at(call.buffers[id].name).bytes);
  }
  preparation_->run(0, {.externals = all, .workspace = scratch.get()}, nullptr);
  wait_for(target.gpu);
}

std::vector<void*> Prepared::externals(std::span<void* const> arguments) const {
  check(block_ != nullptr, "run: this plan was compiled for an architecture, not for a device");
  std::vector<void*> all = externals_;
  std::ranges::copy(arguments, all.begin());
  return all;
}

}  // namespace spotweld::api
