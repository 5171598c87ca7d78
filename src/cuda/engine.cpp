#include "cuda/engine.hpp"

#include <mutex>

#include "base/check.hpp"
#include "cuda/hopper.hpp"
#include "cuda/replay.hpp"
#include "cuda/stages.hpp"
#include "cuda/streaming.hpp"

namespace spotweld::cuda {
namespace {

/// Packs a condition into bits if every kernel that has it walks it in order, eight channels or more at a time.
void pack_masks(Context& context) {
  Plan& plan = context.plan;
  for (BufferId id = plan.externals; id < length(plan.buffers); ++id) {
    context.layouts[id].is_bits = plan.buffers[id].dtype == DType::Bool;
  }
  for (const Segment& segment : plan.segments) {
    for (const Step& step : segment.steps) {
      for (const Kernel& kernel : step) {
        const bool can_pack = is_hopper_conv(context, {&kernel, 1}) || streams_channel_bytes(context, kernel);
        const auto require = [&](BufferId id, bool in_order) {
          const Shape& shape = plan.buffers[id].shape;
          context.layouts[id].is_bits &= can_pack && in_order && rows(shape) == rows(kernel.shape) &&
                                         channels(shape) == channels(kernel.shape);
        };
        for_each_access(kernel, [&](const Access& access) { require(access.buffer, is_dense(access, kernel.shape)); });
        for (const Store& store : kernel.stores) require(store.buffer, true);
      }
    }
  }
  for (BufferId id = plan.externals; id < length(plan.buffers); ++id) {
    Buffer& buffer = plan.buffers[id];
    if (context.layouts[id].is_bits) buffer.bytes = rows(buffer.shape) * ceil_div(channels(buffer.shape), 64) * 8;
  }
}

Launch make_launch(Context& context, const Step& step) {
  int64_t bytes = 0;
  for (const BufferId id : touches(step)) bytes += context.plan.buffers[id].partial ? 0 : context.plan.buffers[id].bytes;
  if (bytes > 8 << 20) context.reversed = !context.reversed;

  if (is_hopper_conv(context, step)) return launch_hopper_conv(context, step);
  if (is_hopper_wgrad(context, step[0])) return launch_hopper_wgrad(context, step[0]);
  return launch_streaming(context, step);
}

class CudaExecutable final : public Executable {
 public:
  CudaExecutable(Plan plan, const Hardware& hardware, Device* device)
      : Executable(std::move(plan)), device_(device), overlaps_launches_(hardware.capability >= 90) {
    Context context{plan_, hardware, std::vector<Layout>(plan_.buffers.size())};
    pack_masks(context);
    chain_stages(context);
    std::vector<Source> sources;
    for (const Segment& segment : plan_.segments) {
      auto& kernels = segments_.emplace_back();
      for (const Step& step : segment.steps) {
        kernels.push_back({make_launch(context, step)});
        sources.push_back(kernels.back().launch.source);
      }
    }
    allocate(plan_);

    const auto binaries = compile(sources, hardware.architecture());
    for (int i = 0; i < length(sources); ++i) kernels_.emplace_back(sources[i], binaries[i]);
    std::optional<Device::Scope> scope;
    if (device != nullptr) scope.emplace(*device);
    auto binary = binaries.begin();
    for (auto& kernels : segments_) {
      for (auto& [launch, function, local_bytes] : kernels) {
        if (device != nullptr) function = device->load(*binary, launch.source.name, launch.shape.shared_bytes);
        local_bytes = (*binary++)->local_bytes;
        launch.source.text = {};
      }
    }
  }

  [[nodiscard]] std::string step_name(int segment, int step) const override {
    return segments_.at(segment).at(step).launch.source.name;
  }

  [[nodiscard]] std::map<std::string, int> local_bytes() const override {
    std::map<std::string, int> most;
    for (const auto& kernels : segments_) {
      for (const Loaded& kernel : kernels) {
        int& bytes = most[kernel.launch.source.name];
        bytes = std::max(bytes, kernel.local_bytes);
      }
    }
    return most;
  }

  [[nodiscard]] const auto& kernels() const { return kernels_; }

 private:
  struct Loaded {
    Launch launch;
    Function function;
    int local_bytes = 0;
  };

  void execute(int segment, const Memory& memory, void* stream) const override {
    check(device_ != nullptr, "run: this plan was compiled for an architecture, not for a device");
    const Device::Scope scope(*device_);
    const std::scoped_lock lock(mutex_);  // The arguments are filled in place; a launch copies them.
    const auto enqueue = [&](void* target) {
      for (auto& [launch, function, local_bytes] : segments_[segment]) {
        Device::launch(function, launch.shape, launch.arguments.bind(plan_, memory), target, overlaps_launches_);
      }
    };
    constexpr int kWorthReplaying = 8;
    if (length(segments_[segment]) < kWorthReplaying) return enqueue(stream);
    replays_.at(segment).run(memory, stream, enqueue);
  }

  Device* device_;
  bool overlaps_launches_;
  std::vector<std::pair<Source, std::shared_ptr<const Binary>>> kernels_;
  mutable std::mutex mutex_;
  mutable std::vector<std::vector<Loaded>> segments_;
  mutable std::array<Replays, 2> replays_;
};

}  // namespace

std::unique_ptr<Executable> make_executable(Plan plan, const Hardware& hardware, Device* device, const Tuning& tuning) {
  auto executable = std::make_unique<CudaExecutable>(std::move(plan), hardware, device);
  for (const Segment& segment : executable->plan().segments) {
    check(tuning.workspace_limit < 0 || segment.workspace_bytes <= tuning.workspace_limit,
          "compile: the plan needs a workspace of {} bytes, above the limit of {}", segment.workspace_bytes,
          tuning.workspace_limit);
  }
  return executable;
}

std::vector<std::pair<Source, std::shared_ptr<const Binary>>> kernels(const Executable& executable) {
  return dynamic_cast<const CudaExecutable&>(executable).kernels();
}

std::vector<int> autotune(const Plan& /*plan*/, Device& /*device*/) { return {}; }

}  // namespace spotweld::cuda
