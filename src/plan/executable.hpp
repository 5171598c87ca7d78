#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "plan/plan.hpp"
#include "plan/prune.hpp"

namespace spotweld {

/// The memory of one call. The two blocks lie at multiples of `kBlockAlignment`.
struct Memory {
  std::span<void* const> externals;  ///< One for each external buffer; null where the segment does not use it.
  void* saved = nullptr;
  void* workspace = nullptr;
  std::span<const double> scalars;  ///< One for each of the plan's.
  /// Does such a step, if the plan has any; on a GPU, in the order of the call's stream. It may throw, which ends the
  /// call.
  std::function<void(const AllGather&)> all_gather;

  [[nodiscard]] std::byte* address(const KernelPlan& plan, BufferId id) const {
    const Buffer& buffer = plan.buffers[id];
    if (buffer.place == Place::External) return static_cast<std::byte*>(externals[id]);
    if (buffer.place == Place::Output) return static_cast<std::byte*>(externals[buffer.host]);
    return static_cast<std::byte*>(buffer.place == Place::Saved ? saved : workspace) + buffer.offset;
  }
};

/// A plan that an engine has made ready to run. Any number of threads may run it at once.
class Executable {
 public:
  Executable(const Executable&) = delete;
  Executable& operator=(const Executable&) = delete;
  virtual ~Executable() = default;

  [[nodiscard]] const KernelPlan& plan() const { return plan_; }
  /// The external buffers that a segment reads or writes.
  [[nodiscard]] const std::vector<BufferId>& externals(int segment) const;
  /// Of both segments, in order.
  [[nodiscard]] const std::vector<const Step*>& steps() const { return steps_; }
  /// What a profiler calls one of those.
  [[nodiscard]] virtual std::string step_name(int step) const = 0;
  /// About how long it takes on a GPU; 0 elsewhere.
  [[nodiscard]] virtual double step_microseconds(int /*step*/) const { return 0; }

  /// Compiles and loads the kernels, which must come before `run`. Until then the plan can only be looked at.
  virtual void load() {}

  /// Part of the backward segment, for the saved block that this one's forward leaves.
  [[nodiscard]] virtual std::unique_ptr<Executable> pruned(const Pruning& pruning) const = 0;

  /// Checks the pointers and the scalars, then runs a segment. On a GPU it only queues the work on `stream`.
  void run(int segment, const Memory& memory, void* stream) const;

 protected:
  explicit Executable(KernelPlan plan);
  virtual void execute(int segment, const Memory& memory, void* stream) const = 0;
  [[nodiscard]] bool communicates(int segment) const { return communicates_[segment]; }

  KernelPlan plan_;

 private:
  std::vector<const Step*> steps_;
  std::vector<std::vector<BufferId>> externals_;
  std::vector<bool> communicates_;
};

}  // namespace spotweld
