#include "cuda/engine.hpp"

#include <mutex>

#include "base/check.hpp"
#include "cuda/jit/compile.hpp"
#include "cuda/launches.hpp"
#include "cuda/runtime/driver.hpp"
#include "cuda/runtime/replay.hpp"
#include "cuda/skeletons/table.hpp"

namespace spotweld::cuda {
namespace {

class CudaExecutable final : public Executable {
 public:
  CudaExecutable(KernelPlan source, Selection selection, const Hardware& hardware, Device* device,
                 std::vector<int> choices)
      : Executable(std::move(selection.plan)),
        source_(std::move(source)),
        choices_(std::move(choices)),
        hardware_(hardware),
        device_(device),
        selection_(std::move(selection)) {
    selection_.plan = {.buffers = plan_.buffers};  // All that launching needs.
  }

  void load() override {
    if (selection_.binaries.empty()) build({&selection_, 1}, hardware_, device_);
  }

  [[nodiscard]] double step_microseconds(int step) const override {
    if (hardware_.portable) return 0;  // Whoever asks for that wants those kernels, however slow.
    const Step& own = *steps().at(step);
    return skeleton_of(own).microseconds(plan_, own, selection_.launches[step], hardware_);
  }

  [[nodiscard]] std::unique_ptr<Executable> pruned(const Pruning& pruning) const override {
    return make_executable(prune(source_, plan_, pruning), hardware_, device_, {choices_});
  }

  [[nodiscard]] std::string step_name(int step) const override { return selection_.launches.at(step).source.name; }

  [[nodiscard]] std::vector<std::pair<Source, std::shared_ptr<const Binary>>> kernels() const {
    std::vector<std::pair<Source, std::shared_ptr<const Binary>>> all;
    all.reserve(selection_.launches.size());
    for (int i = 0; i < length(selection_.binaries); ++i) {
      if (selection_.binaries[i]) all.emplace_back(selection_.launches[i].source, selection_.binaries[i]);
    }
    return all;
  }

 private:
  [[nodiscard]] int first_launch(int segment) const { return segment == 0 ? 0 : length(plan_.segments[0].steps); }

  void execute(int segment, const Memory& memory, void* stream) const override {
    check(device_ != nullptr, "run: this plan was compiled for an architecture, not for a device");
    check(selection_.functions.size() == selection_.launches.size(), "run: the plan's kernels have not been loaded");
    if (communicates(segment)) return execute_with_peers(segment, memory, stream);
    const Device::Scope scope(*device_);
    const std::scoped_lock lock(mutex_);  // The arguments are filled in place; a launch copies them.
    const int steps = length(plan_.segments[segment].steps);
    const auto bind = [&] {
      std::vector<Call> calls(steps);
      for (int step = 0; step < steps; ++step) calls[step] = selection_.bind(first_launch(segment) + step, memory);
      return calls;
    };
    constexpr int kWorthReplaying = 3;  // Six launches cost the host twice as much as their graph.
    const bool replays = steps >= kWorthReplaying && device_->takes_graphs(stream);
    if (void* graph = replays ? replays_.at(segment).find(memory, *device_, bind) : nullptr) {
      return driver().require(driver().cuGraphLaunch(graph, stream), "replay a graph");
    }
    for (int step = 0; step < steps; ++step)
      device_->launch(selection_.bind(first_launch(segment) + step, memory), stream);
  }

  /// The runs of kernels between collectives are too short to be worth replaying. The caller's function may block, or
  /// switch devices, so it runs without the lock and outside the scope.
  void execute_with_peers(int segment, const Memory& memory, void* stream) const {
    const std::vector<Step>& steps = plan_.segments[segment].steps;
    for (int step = 0; step < length(steps); ++step) {
      if (const AllGather* collective = all_gather_of(steps[step])) {
        memory.all_gather(*collective);
        continue;
      }
      const Device::Scope scope(*device_);
      const std::scoped_lock lock(mutex_);
      device_->launch(selection_.bind(first_launch(segment) + step, memory), stream);
    }
  }

  KernelPlan source_;  ///< As the planner made it.
  std::vector<int> choices_;
  Hardware hardware_;
  Device* device_;
  mutable std::mutex mutex_;
  mutable Selection selection_;
  mutable std::array<Replays, 2> replays_;
};

}  // namespace

std::unique_ptr<Executable> make_executable(KernelPlan plan, const Hardware& hardware, Device* device,
                                            const Tuning& tuning) {
  Selection selection = select_launches(plan, hardware, tuning);
  return std::make_unique<CudaExecutable>(std::move(plan), std::move(selection), hardware, device, tuning.choices);
}

std::vector<std::pair<Source, std::shared_ptr<const Binary>>> kernels(const Executable& executable) {
  const auto* own = dynamic_cast<const CudaExecutable*>(&executable);
  if (own == nullptr) return {};
  return own->kernels();
}

std::vector<int> choices_among(const std::vector<std::uint64_t>& digests, const KernelPlan& plan,
                               const Hardware& hardware) {
  std::vector<int> choices;
  for (int position = 0, most = 1; position < most; ++position) {
    const std::vector<Launch> launches = select_launches(plan, hardware, {.position = position}).launches;
    choices.resize(launches.size());
    for (int step = 0; step < length(launches); ++step) {
      most = std::max(most, launches[step].candidates);
      if (choices[step] == 0 && contains(digests, digest(launches[step].source, hardware.architecture())))
        choices[step] = launches[step].choice;
    }
  }
  return choices;
}

}  // namespace spotweld::cuda
