#include "planner/passes.hpp"

#include <limits>
#include <map>
#include <set>

namespace spotweld {
namespace {

/// A launch costs about as much as such a kernel's work: weight casts, and the arithmetic between two passes.
bool is_small(const Kernel& kernel) { return !kernel.has_core() && elements(kernel.shape) <= int64_t{1} << 22; }

/// More than the 8-byte words that a kernel adds to a launch's arguments.
int argument_words(const Kernel& kernel) {
  const Program& program = kernel.program;
  const int rank = length(kernel.shape);
  int words = 16 + 3 * rank + length(program.scalars) + length(program.constants);
  for (const Access& load : program.loads) words += 2 + rank + 2 * length(load.guards);
  return words + (1 + rank) * (length(writes(kernel)) + length(program.indices));
}

/// A small kernel joins the first shared step at which its inputs are ready. Failing that, it waits until some large
/// kernel needs a waiting one, so that as many as possible go together.
class Batcher {
 public:
  Batcher(int buffers, const TargetInfo& target) : max_words_(target.argument_bytes / 8), writers_(buffers) {}

  void add(Kernel kernel) {
    Task task{.number = length(step_of_)};
    step_of_.push_back(kWaiting - 1);
    for (const BufferId buffer : reads(kernel)) std::ranges::copy(writers_[buffer], std::back_inserter(task.after));
    for (const BufferId buffer : writes(kernel)) writers_[buffer].push_back(task.number);
    task.kernel = std::move(kernel);

    if (!is_small(task.kernel)) {
      while (ready_at(task) == kWaiting) flush();
      steps_.emplace_back();
      append(std::move(task), length(steps_) - 1);
    } else if (const auto step = open_.lower_bound(ready_at(task)); step != open_.end() && has_room(*step, task)) {
      append(std::move(task), *step);
    } else {
      waiting_.push_back(std::move(task));
      if (length(waiting_) == kMaxWaiting) flush_all();
    }
  }

  std::vector<Step> finish() && {
    flush_all();
    return std::move(steps_);
  }

 private:
  static constexpr int kWaiting = std::numeric_limits<int>::max();
  /// Keeps the time linear: each flush looks at all that wait.
  static constexpr int kMaxWaiting = 512;

  struct Task {
    int number = 0;
    std::vector<int> after;  ///< The tasks that write what it reads.
    Kernel kernel;
  };

  [[nodiscard]] int ready_at(const Task& task) const {
    int step = 0;
    for (const int number : task.after) step = std::max(step, step_of_[number] + 1);
    return step;
  }

  /// Closes the step if it has not.
  bool has_room(int step, const Task& task) {
    if (words_[step] > 0 && words_[step] + argument_words(task.kernel) > max_words_) open_.erase(step);
    return open_.contains(step);
  }

  void append(Task task, int step) {
    step_of_[task.number] = step;
    words_[step] += argument_words(task.kernel);
    steps_[step].kernels.push_back(std::move(task.kernel));
  }

  void flush() {
    const int step = length(steps_);
    steps_.emplace_back();
    open_.insert(step);
    std::vector<Task> later;
    for (Task& task : waiting_) {
      if (ready_at(task) <= step && has_room(step, task)) {
        append(std::move(task), step);
      } else {
        later.push_back(std::move(task));
      }
    }
    waiting_ = std::move(later);
  }

  void flush_all() {
    while (!waiting_.empty()) flush();
  }

  int max_words_;
  std::vector<Step> steps_;
  std::vector<std::vector<int>> writers_;  ///< For each buffer, its tasks so far.
  std::vector<int> step_of_;               ///< For each task.
  std::set<int> open_;                     ///< The shared steps that have room.
  std::map<int, int> words_;
  std::vector<Task> waiting_;
};

/// An input may be overwritten where only its writer reads it, element for element. Any other is copied first.
Step copy_updated_inputs(KernelPlan& plan) {
  std::map<BufferId, const Kernel*> writers;
  for_each_kernel(plan, [&](const Kernel& kernel) {
    for (const Store& store : kernel.stores) writers[store.buffer] = &kernel;
  });
  const auto is_updated = [&](BufferId id) { return id < plan.inputs && writers.contains(id); };

  std::map<BufferId, BufferId> copies;
  for_each_kernel(plan, [&](const Kernel& kernel) {
    for_each_access(kernel, [&](const Access& access) {
      if (!is_updated(access.buffer)) return;
      const bool is_safe = writers[access.buffer] == &kernel && !kernel.has_core() && is_dense(access, kernel.shape);
      if (!is_safe) copies.try_emplace(access.buffer, length(plan.buffers) + length(copies));
    });
  });
  for_each_kernel(plan, [&](Kernel& kernel) {
    for_each_access(kernel, [&](Access& access) {
      if (copies.contains(access.buffer)) access.buffer = copies[access.buffer];
    });
  });

  Step step;
  plan.buffers.resize(plan.buffers.size() + copies.size());
  for (const auto& [input, copy] : copies) {
    const Buffer& old = plan.buffers[input];
    const Shape flat{elements(old.shape)};
    plan.buffers[copy] = {.shape = old.shape, .dtype = old.dtype, .bytes = old.bytes};
    step.kernels.push_back({.shape = flat,
                            .real = DType::Float64,
                            .program = {.loads = {{.buffer = input, .strides = dense_strides(flat)}}},
                            .stores = {{0, copy}},
                            .label = old.name});
  }
  return step;
}

std::vector<Step> batch(std::vector<Step> steps, int buffers, const TargetInfo& target) {
  Batcher batcher(buffers, target);
  for (Step& step : steps) {
    for (Kernel& kernel : step.kernels) batcher.add(std::move(kernel));
  }
  return std::move(batcher).finish();
}

}  // namespace

void schedule(KernelPlan& plan, const TargetInfo& target) {
  const Step copies = copy_updated_inputs(plan);
  for (Segment& segment : plan.segments) segment.steps = batch(std::move(segment.steps), length(plan.buffers), target);
  const std::vector<Step> first = batch({copies}, length(plan.buffers), target);
  plan.segments[0].steps.insert(plan.segments[0].steps.begin(), first.begin(), first.end());
}

}  // namespace spotweld
