#include "api/compiled.hpp"

#include "api/tuning.hpp"
#include "base/check.hpp"
#include "cpu/engine.hpp"
#include "cuda/engine.hpp"
#include "cuda/jit/compile.hpp"
#include "plan/summary.hpp"
#include "planner/planner.hpp"

namespace spotweld::api {
namespace {

/// A loop that slices anew at each call must not grow without bound.
constexpr std::size_t kMaxVariants = 64;

KernelPlan plan_for(const Lowering& lowering, const Target& target) {
  return make_plan(lowering.lowered().graph, {.target = target.info()});
}

/// Asking for room to align the workspace lets callers pass any pointer.
int64_t with_slack(int64_t workspace) { return workspace == 0 ? 0 : workspace + kBlockAlignment; }

void check_limit(int64_t workspace, int64_t limit) {
  check(limit < 0 || with_slack(workspace) <= limit,
        "compile: the plan needs a workspace of {} bytes, above the limit of {}", with_slack(workspace), limit);
}

std::unique_ptr<Executable> build(const KernelPlan& plan, const Target& target, int64_t limit,
                                  std::vector<int>& choices) {
  if (!target.hardware) {
    auto executable = cpu::make_executable(plan);
    check_limit(executable->plan().segments[0].workspace_bytes, limit);
    return executable;
  }
  const int64_t room = limit < 0 ? limit : std::max<int64_t>(limit - kBlockAlignment, 0);
  const auto fits = [&] { return room < 0 || cuda::workspace_bytes(plan, *target.hardware, {choices, room}) <= room; };
  if (!choices.empty() && !fits()) choices.clear();  // Tuning knows no limit.
  if (!fits()) check_limit(cuda::workspace_bytes(plan, *target.hardware, {}), limit);
  return cuda::make_executable(plan, *target.hardware, target.gpu, {choices, room});
}

}  // namespace

Compiled::Compiled(std::vector<Record> records, Settings settings, const std::vector<Layout>& layouts)
    : records_(std::move(records)), settings_(std::move(settings)) {
  const Lowering lowering(records_, layouts);
  inputs_ = lowering.lowered().inputs;
  outputs_ = lowering.lowered().outputs;
  layouts_ = lowering.lowered().layouts;
  check(!outputs_.empty(), "compile: the graph has no output");

  auto& [target, limit, choices, at_hand] = settings_;
  const KernelPlan plan = plan_for(lowering, target);
  if (!choices) choices = target.hardware ? recall_tuning(checksum(records_), target.stamp()) : std::vector<int>{};
  if (choices->empty() && target.hardware && !at_hand.empty())
    choices = cuda::choices_among(at_hand, plan, *target.hardware);
  executable_ = build(plan, target, limit, *choices);
  executable_->load();
}

Compiled::Pointer Compiled::from_file(File file, std::string_view device) {
  check(file.plan || !device.empty(), "it holds a graph but no plan; name a device, or use Graph's load");
  StoredPlan stored = std::move(file.plan).value_or(StoredPlan{});
  Settings settings{Target(device.empty() ? stored.device : device), stored.workspace_limit};
  // Choices hold for one GPU, where planning repeats itself exactly. Kernels serve any of its architecture.
  const bool is_same = stored.stamp == settings.target.stamp();
  if (is_same && (!stored.choices.empty() || !stored.kernels.empty())) settings.choices = stored.choices;
  if (!stored.stamp.starts_with(settings.target.kernel_stamp())) stored.kernels.clear();
  for (StoredKernel& kernel : stored.kernels) {
    if (!is_same) settings.at_hand.push_back(kernel.digest);
    cuda::offer(kernel.digest, std::move(kernel.binary));
  }
  return std::make_shared<Compiled>(std::move(file.records), std::move(settings));
}

Compiled::Pointer Compiled::load(const std::filesystem::path& path, std::string_view device) {
  try {
    return from_file(read_file(path), device);
  } catch (const Error& error) {
    fail("load {}: {}", path.string(), error.what());
  }
}

File Compiled::to_file() const {
  const auto& [target, limit, choices, at_hand] = settings_;
  // Without a GPU's number: the machine that loads the file may have fewer.
  StoredPlan stored{target.hardware ? "cuda" : "cpu", limit, target.stamp(), choices.value_or(std::vector<int>{})};
  if (target.hardware) {
    for (const auto& [source, binary] : cuda::kernels(*executable_)) {
      const std::uint64_t digest = cuda::digest(source, target.hardware->architecture());
      if (std::ranges::count(stored.kernels, digest, &StoredKernel::digest) > 0) continue;
      stored.kernels.push_back({source.name, digest, *binary});
    }
  }
  return {records_, stored};
}

std::size_t Compiled::workspace_bytes() const { return with_slack(executable_->plan().segments[0].workspace_bytes); }

std::string Compiled::to_string() const {
  std::string text = fmt::format("plan for {}, with a workspace of {} bytes", device(), workspace_bytes());
  const auto add = [&](std::string_view kind, const TensorInfo& x) {
    text += x.is_scalar ? fmt::format("\n  scalar {}: {}", x.name, x.dtype)
                        : fmt::format("\n  {} {}: {}{}, strides {}", kind, x.name, x.dtype, x.shape, x.strides);
  };
  for (const TensorInfo& x : inputs_) add("input", x);
  for (const TensorInfo& x : outputs_) add("output", x);
  const std::vector<Step>& steps = executable_->plan().segments[0].steps;
  for (int step = 0; step < length(steps); ++step) {
    const StepSummary summary = summarize(executable_->plan(), steps[step]);
    text += fmt::format("\n  kernel {}: {}; {} bytes, {} flops", executable_->step_name(0, step),
                        fmt::join(summary.ops, ", "), summary.bytes, summary.flops);
  }
  return text;
}

Compiled::Pointer Compiled::autotuned() const {
  const Target& target = settings_.target;
  if (!target.hardware) return shared_from_this();
  check(target.gpu != nullptr, "autotune: this plan was compiled for an architecture, not for a device");
  const std::vector<int> choices =
      cuda::autotune(plan_for(Lowering(records_, {}), target), *target.hardware, *target.gpu);
  remember_tuning(checksum(records_), target.stamp(), choices);
  return std::make_shared<Compiled>(records_, Settings{target, settings_.workspace_limit, choices});
}

Compiled::Pointer Compiled::variant(std::span<void* const> addresses, const std::vector<Strides>& strides) const {
  check(addresses.size() >= layouts_.size() && (strides.empty() || strides.size() == layouts_.size()),
        "run: expected {} input tensors", layouts_.size());
  std::vector<Layout> layouts;
  for (const TensorInfo& x : inputs_) {
    if (x.is_scalar) continue;
    const std::size_t i = layouts.size();
    const bool aligned = reinterpret_cast<std::uintptr_t>(addresses[i]) % 16 == 0;
    layouts.push_back(make_layout(x.shape, strides.empty() ? x.strides : strides[i], aligned));
  }
  if (layouts == layouts_) return shared_from_this();
  {
    const std::scoped_lock lock(mutex_);
    if (const auto found = variants_.find(layouts); found != variants_.end()) return found->second;
  }
  // Compiled outside the lock. The choices do not carry over, as another layout may take other steps.
  const Settings settings{settings_.target, settings_.workspace_limit, std::vector<int>{}};
  const Pointer variant = std::make_shared<Compiled>(records_, settings, layouts);
  const std::scoped_lock lock(mutex_);
  if (variants_.size() >= kMaxVariants) variants_.clear();
  return variants_[layouts] = variant;
}

void Compiled::run(std::span<void* const> addresses, std::span<const double> scalars, std::span<std::byte> workspace,
                   void* stream) const {
  const std::size_t needed = workspace_bytes();
  const std::size_t given = workspace.data() == nullptr ? 0 : workspace.size();
  check(given >= needed, "run: the workspace must have {} bytes, got {}", needed, given);
  const auto gap = -reinterpret_cast<std::uintptr_t>(workspace.data()) % kBlockAlignment;
  executable_->run(0, {addresses, nullptr, needed == 0 ? nullptr : workspace.data() + gap, scalars}, stream);
}

}  // namespace spotweld::api
