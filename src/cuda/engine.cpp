#include "cuda/engine.hpp"

#include <mutex>

#include "base/check.hpp"
#include "cuda/driver.hpp"
#include "cuda/estimate.hpp"
#include "cuda/lower.hpp"
#include "cuda/replay.hpp"

namespace spotweld::cuda {
namespace {

class CudaExecutable final : public Executable {
 public:
  CudaExecutable(Plan source, Lowered lowered, const Hardware& hardware, Device* device, bool shares_gpu)
      : Executable(lowered.plan),
        source_(std::move(source)),
        hardware_(hardware),
        device_(device),
        shares_gpu_(shares_gpu),
        lowered_(std::move(lowered)) {
    lowered_.plan.segments = {};  // Launching needs only the buffers.
  }

  void load() override {
    if (lowered_.binaries.empty()) build({&lowered_, 1}, hardware_, device_);
  }

  [[nodiscard]] double step_microseconds(int segment, int step) const override {
    return microseconds(plan_, plan_.segments.at(segment).steps.at(step),
                        lowered_.launches[first_launch(segment) + step], hardware_);
  }

  [[nodiscard]] std::unique_ptr<Executable> pruned(const Pruning& pruning) const override {
    return make_executable(prune(source_, plan_, pruning), hardware_, device_, {.shares_gpu = shares_gpu_});
  }

  [[nodiscard]] std::string step_name(int segment, int step) const override {
    return lowered_.launches.at(first_launch(segment) + step).source.name;
  }

  [[nodiscard]] std::map<std::string, int> local_bytes() const override {
    std::map<std::string, int> most;
    for (const auto& [source, binary] : kernels()) most[source.name] = std::max(most[source.name], binary->local_bytes);
    return most;
  }

  [[nodiscard]] std::vector<std::pair<Source, std::shared_ptr<const Binary>>> kernels() const {
    std::vector<std::pair<Source, std::shared_ptr<const Binary>>> all;
    all.reserve(lowered_.launches.size());
    for (int i = 0; i < length(lowered_.binaries); ++i) {
      if (lowered_.binaries[i]) all.emplace_back(lowered_.launches[i].source, lowered_.binaries[i]);
    }
    return all;
  }

 private:
  [[nodiscard]] int first_launch(int segment) const { return segment == 0 ? 0 : length(plan_.segments[0].steps); }

  void execute(int segment, const Memory& memory, void* stream) const override {
    check(device_ != nullptr, "run: this plan was compiled for an architecture, not for a device");
    check(lowered_.functions.size() == lowered_.launches.size(), "run: the plan's kernels have not been loaded");
    if (communicates(segment)) return execute_with_peers(segment, memory, stream);
    const Device::Scope scope(*device_);
    const std::scoped_lock lock(mutex_);  // The arguments are filled in place; a launch copies them.
    const int steps = length(plan_.segments[segment].steps);
    const auto bind = [&] {
      std::vector<Call> calls(steps);
      for (int step = 0; step < steps; ++step) calls[step] = lowered_.bind(first_launch(segment) + step, memory);
      return calls;
    };
    constexpr int kWorthReplaying = 3;  // Six launches cost the host twice as much as their graph.
    const bool replays = steps >= kWorthReplaying && device_->takes_graphs(stream);
    if (void* graph = replays ? replays_.at(segment).find(memory, *device_, bind) : nullptr) {
      return driver().require(driver().cuGraphLaunch(graph, stream), "replay a graph");
    }
    for (int step = 0; step < steps; ++step)
      device_->launch(lowered_.bind(first_launch(segment) + step, memory), stream);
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
      device_->launch(lowered_.bind(first_launch(segment) + step, memory), stream);
    }
  }

  Plan source_;  ///< As the planner made it.
  Hardware hardware_;
  Device* device_;
  bool shares_gpu_;
  mutable std::mutex mutex_;
  mutable Lowered lowered_;
  mutable std::array<Replays, 2> replays_;
};

}  // namespace

std::unique_ptr<Executable> make_executable(Plan plan, const Hardware& hardware, Device* device, const Tuning& tuning) {
  Lowered lowered = lower(plan, hardware, tuning);
  return std::make_unique<CudaExecutable>(std::move(plan), std::move(lowered), hardware, device, tuning.shares_gpu);
}

std::vector<std::pair<Source, std::shared_ptr<const Binary>>> kernels(const Executable& executable) {
  const auto* own = dynamic_cast<const CudaExecutable*>(&executable);
  if (own == nullptr) return {};
  return own->kernels();
}

std::vector<int> ranks_among(const std::vector<std::uint64_t>& digests, const Plan& plan, const Hardware& hardware) {
  const std::vector<Launch> first = lower(plan, hardware, {}).launches;
  std::vector<int> ranks(first.size());
  for (int rank = std::ranges::max(first, {}, &Launch::candidates).candidates - 1; rank >= 0; --rank) {
    const Lowered lowered = lower(plan, hardware, {.ranks = std::vector(ranks.size(), rank)});
    for (int step = 0; step < length(ranks); ++step) {
      if (contains(digests, digest(lowered.launches[step].source, hardware.architecture()))) ranks[step] = rank;
    }
  }
  return ranks;
}

}  // namespace spotweld::cuda
