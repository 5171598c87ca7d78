#include "api/compiled.hpp"

#include <utility>

#include "api/tuning.hpp"
#include "base/check.hpp"
#include "cpu/engine.hpp"
#include "cuda/engine.hpp"
#include "plan/preparation.hpp"
#include "plan/summary.hpp"
#include "planner/planner.hpp"

namespace spotweld::api {
namespace {

/// A loop that slices anew at each call must not grow without bound.
constexpr std::size_t kMaxVariants = 64;

KernelPlan plan_for(const Lowering& lowering, const Target& target) {
  return make_plan(lowering.lowered().graph, {.target = target.info(), .rewrites = lowering.lowered().rewrites});
}

/// Takes the kernels that prepare weights out of a plan, and returns them.
KernelPlan take_preparation(KernelPlan& plan, const Weights& weights) {
  std::vector<BufferId> ids;
  for (BufferId id = 0; id < plan.inputs; ++id) {
    if (weights.contains(plan.buffers[id].name)) ids.push_back(id);
  }
  return split_preparation(plan, ids);
}

/// Lets a plan that reads an input as `declared` take it in another layout, by copying it first.
void copy_input(KernelPlan& plan, BufferId input, const TensorInfo& declared, const Layout& layout) {
  const Order order = memory_order(declared.shape, declared.strides);
  const Shape shape = order.empty() ? Shape{1} : permute(declared.shape, order);
  const Strides strides = order.empty() ? Strides{0} : permute(layout.strides, order);
  const BufferId copy = length(plan.buffers);
  const Buffer old = plan.buffers[input];
  plan.buffers.push_back({.shape = old.shape, .dtype = old.dtype, .bytes = old.bytes});
  plan.buffers[input].shape = shape;
  plan.buffers[input].strides = strides;
  plan.buffers[input].aligned = layout.aligned;
  for_each_kernel(plan, [&](Kernel& kernel) {
    for_each_access(kernel, [&](Access& access) { access.buffer = access.buffer == input ? copy : access.buffer; });
  });
  const Kernel kernel{.shape = shape,
                      .real = size_of(old.dtype) < 4 || old.dtype == DType::Float32 ? DType::Float32 : DType::Float64,
                      .program = {.loads = {{.buffer = input, .strides = strides}}},
                      .stores = {{0, copy}},
                      .label = old.name};
  plan.segments[0].steps.insert(plan.segments[0].steps.begin(), Step{{kernel}});
}

TensorInfo with_strides(const TensorInfo& x, const Strides& strides) {
  const Record input{"input", {}, {{"name", x.name}, {"shape", x.shape}, {"dtype", x.dtype}, {"strides", strides}}};
  return Lowering({&input, 1}, {}).lowered().inputs[0];
}

/// The same graph has other steps if it holds weights.
std::uint64_t tuning_key(std::span<const Record> records, const Compiled::Settings& settings) {
  return checksum(records) + (settings.weights ? 1 : 0);
}

/// Asking for room to align the workspace lets callers pass any pointer.
int64_t with_slack(int64_t workspace) { return workspace == 0 ? 0 : workspace + kBlockAlignment; }

int64_t saved_bytes(const KernelPlan& plan) { return round_up(plan.saved_bytes, kBlockAlignment); }

/// A public call runs all segments, with the saved block in front of their workspace.
int64_t all_bytes(const KernelPlan& plan) {
  return saved_bytes(plan) + std::ranges::max(plan.segments, {}, &Segment::workspace_bytes).workspace_bytes;
}

/// Tensors with gaps may interleave, such as two outputs that fill one buffer's channels.
bool is_dense(const TensorInfo& info) {
  return static_cast<int64_t>(info.bytes) == elements(info.shape) * size_of(parse_dtype(info.dtype));
}

/// Null pointers have an error of their own.
bool meet(const void* first, std::size_t first_bytes, const void* second, std::size_t second_bytes) {
  const auto a = reinterpret_cast<std::uintptr_t>(first);
  const auto b = reinterpret_cast<std::uintptr_t>(second);
  return a != 0 && b != 0 && std::max(a, b) < std::min(a + first_bytes, b + second_bytes);
}

/// Hands a plan to the target's engine. The settings keep the choices that it takes.
std::unique_ptr<Executable> make_executable(KernelPlan plan, Compiled::Settings& settings) {
  const auto& [target, limit, stored, at_hand, weights, prepared] = settings;
  if (!target.hardware) return cpu::make_executable(std::move(plan));
  std::vector<int>& choices = settings.choices ? *settings.choices : settings.choices.emplace();
  if (choices.empty() && !at_hand.empty()) choices = cuda::choices_among(at_hand, plan, *target.hardware);
  if (limit < 0) return cuda::make_executable(std::move(plan), *target.hardware, target.gpu, {choices});
  const int64_t room = std::max<int64_t>(limit - kBlockAlignment, 0);
  auto executable = cuda::make_executable(plan, *target.hardware, target.gpu, {choices, room});
  if (with_slack(all_bytes(executable->plan())) <= limit) return executable;
  // Tuning knows no limit, so try without it. An untuned plan fails: the error names what it needs without a limit.
  const bool was_tuned = !std::exchange(choices, {}).empty();
  return cuda::make_executable(std::move(plan), *target.hardware, target.gpu, {{}, was_tuned ? room : -1});
}

}  // namespace

Compiled::Compiled(std::vector<Record> records, Settings settings, const std::vector<Layout>& layouts)
    : records_(std::move(records)), settings_(std::move(settings)) {
  if (weights() != nullptr) lay_out_weights(records_, *weights());
  const Lowering lowering(records_, weights() != nullptr ? std::vector<Layout>{} : layouts);
  inputs_ = lowering.lowered().inputs;
  outputs_ = lowering.lowered().outputs;
  layouts_ = lowering.lowered().layouts;
  check(!outputs_.empty(), "compile: the graph has no output");

  const core::Graph& graph = lowering.lowered().graph;
  for (const Output& output : graph.outputs()) {
    if (output.updates >= 0) updated_.push_back(position_of(graph.inputs(), output.updates));
  }

  const Target& target = settings_.target;
  KernelPlan plan = plan_for(lowering, target);
  if (weights() != nullptr) hold_weights(plan, layouts);
  std::ranges::remove_copy_if(inputs_, std::back_inserter(tensors_), &TensorInfo::is_scalar);
  tensors_.insert(tensors_.end(), outputs_.begin(), outputs_.end());

  if (!settings_.choices && target.hardware)
    settings_.choices = recall_tuning(tuning_key(records_, settings_), target.stamp());
  executable_ = make_executable(std::move(plan), settings_);
  const int64_t limit = settings_.workspace_limit;
  check(limit < 0 || std::cmp_less_equal(workspace_bytes(), limit),
        "compile: the plan needs a workspace of {} bytes, above the limit of {}", workspace_bytes(), limit);
}

void Compiled::hold_weights(KernelPlan& plan, const std::vector<Layout>& layouts) {
  check(plan.segments.size() == 1 && updated_.empty(),
        "compile: a plan with weights can have no backward pass, and cannot overwrite an input");
  KernelPlan preparation = take_preparation(plan, *weights());
  const std::vector<Layout> declared = std::exchange(layouts_, {});
  auto own = declared.begin();
  for (TensorInfo& x : inputs_) {
    if (x.is_scalar) continue;
    const Layout& layout = *own++;
    if (weights()->contains(x.name)) continue;
    check(is_dense(x) && keeps_apart(x.shape, x.strides), "input {}: beside weights it must be dense, got strides {}",
          x.name, x.strides);
    // Planning anew for another layout might need the weights prepared in another way, and so a second time.
    const BufferId id = length(layouts_);
    if (layouts_.emplace_back(layouts.empty() ? layout : layouts[id]) == layout) continue;
    copy_input(plan, id, std::exchange(x, with_strides(x, layouts[id].strides)), layouts[id]);
  }
  std::erase_if(inputs_, [&](const TensorInfo& x) { return weights()->contains(x.name); });

  if (settings_.prepared) return;
  Settings settings{.target = settings_.target, .at_hand = settings_.at_hand};
  settings_.prepared = std::make_shared<Prepared>(make_executable(std::move(preparation), settings), plan,
                                                  length(layouts_) + length(outputs_), *weights(), settings.target);
}

Compiled::Pointer Compiled::make(std::vector<Record> records, Settings settings, const std::vector<Layout>& layouts) {
  const auto compiled = std::make_shared<Compiled>(std::move(records), std::move(settings), layouts);
  compiled->executable().load();
  return compiled;
}

std::size_t Compiled::workspace_bytes() const { return with_slack(all_bytes(executable_->plan())); }

std::string Compiled::to_string() const {
  std::string text = fmt::format("plan for {}, with a workspace of {} bytes", device(), workspace_bytes());
  const auto add = [&](std::string_view kind, const TensorInfo& x) {
    text += x.is_scalar ? fmt::format("\n  scalar {}: {}", x.name, x.dtype)
                        : fmt::format("\n  {} {}: {}{}, strides {}", kind, x.name, x.dtype, x.shape, x.strides);
  };
  for (const TensorInfo& x : inputs_) add("input", x);
  for (const TensorInfo& x : outputs_) add("output", x);
  if (const auto& prepared = settings_.prepared) {
    text += fmt::format("\n  {} weights, which take {} bytes once {} kernels have prepared them", weights()->size(),
                        prepared->bytes(), prepared->preparation().steps().size());
  }
  for (int step = 0; step < length(executable_->steps()); ++step) {
    const StepSummary summary = summarize(executable_->plan(), *executable_->steps()[step]);
    text += fmt::format("\n  kernel {}: {}; {} bytes, {} flops", executable_->step_name(step),
                        fmt::join(summary.ops, ", "), summary.bytes, summary.flops);
  }
  return text;
}

Compiled::Settings Compiled::with_choices(std::optional<std::vector<int>> choices) const {
  return {settings_.target, settings_.workspace_limit, std::move(choices), {}, settings_.weights, settings_.prepared};
}

Compiled::Pointer Compiled::autotuned() const {
  const Target& target = settings_.target;
  if (!target.hardware) return shared_from_this();
  check(target.gpu != nullptr, "autotune: this plan was compiled for an architecture, not for a device");
  KernelPlan plan = plan_for(Lowering(records_, {}), target);
  if (weights() != nullptr) take_preparation(plan, *weights());
  const std::vector<int> choices = cuda::autotune(plan, *target.hardware, *target.gpu);
  remember_tuning(tuning_key(records_, settings_), target.stamp(), choices);
  return make(records_, with_choices(choices));
}

Compiled::Pointer Compiled::variant(std::span<void* const> addresses, const std::vector<Strides>& strides) const {
  check(addresses.size() >= layouts_.size() && (strides.empty() || strides.size() == layouts_.size()),
        "run: expected {} input tensors", layouts_.size());
  std::vector<Layout> layouts;
  for (int i = 0; i < length(layouts_); ++i) {
    const bool aligned = reinterpret_cast<std::uintptr_t>(addresses[i]) % 16 == 0;
    layouts.push_back(
        {canonical_strides(tensors_[i].shape, strides.empty() ? tensors_[i].strides : strides[i]), aligned});
  }
  if (layouts == layouts_) return shared_from_this();
  {
    const std::scoped_lock lock(mutex_);
    if (const auto found = variants_.find(layouts); found != variants_.end()) return found->second;
  }
  // Compiled outside the lock. The choices carry over only with weights: otherwise another layout may take other steps.
  const auto choices = weights() != nullptr ? settings_.choices : std::vector<int>{};
  const Pointer variant = make(records_, with_choices(choices), layouts);
  const std::scoped_lock lock(mutex_);
  if (variants_.size() >= kMaxVariants) variants_.clear();
  return variants_[layouts] = variant;
}

void Compiled::check_overlaps(std::span<void* const> addresses, std::span<std::byte> workspace) const {
  const auto overlap = [&](int i, int j) {
    return i != j && meet(addresses[i], tensors_[i].bytes, addresses[j], tensors_[j].bytes) &&
           (addresses[i] == addresses[j] || is_dense(tensors_[i]) || is_dense(tensors_[j]));
  };
  for (const int input : updated_) {
    for (int i = 0; i < length(tensors_); ++i)
      check(!overlap(input, i), "run: {} is overwritten, so it must not share memory with {}", tensors_[input].name,
            tensors_[i].name);
  }
  for (int i = 0; i < length(tensors_); ++i) {
    const std::string& name = tensors_[i].name;
    for (int output = std::max(i, length(layouts_)); output < length(tensors_); ++output)
      check(!overlap(output, i), "run: the output {} overlaps {}", tensors_[output].name, name);
    check(!meet(workspace.data(), workspace.size(), addresses[i], tensors_[i].bytes), "run: the workspace overlaps {}",
          name);
  }
}

void Compiled::run(std::span<void* const> addresses, std::span<const double> scalars, std::span<std::byte> workspace,
                   void* stream) const {
  const std::size_t needed = workspace_bytes();
  const std::size_t given = workspace.data() == nullptr ? 0 : workspace.size();
  check(given >= needed, "run: the workspace must have {} bytes, got {}", needed, given);
  check(addresses.size() == tensors_.size(), "run: expected {} tensors, got {}", tensors_.size(), addresses.size());
  check_overlaps(addresses, workspace.first(needed));  // The tensors may lie further on in the caller's block.
  const auto gap = -reinterpret_cast<std::uintptr_t>(workspace.data()) % kBlockAlignment;
  const KernelPlan& plan = executable_->plan();
  std::byte* const saved = needed == 0 ? nullptr : workspace.data() + gap;
  std::vector<void*> with_weights;
  if (settings_.prepared) addresses = with_weights = settings_.prepared->externals(addresses);
  for (int segment = 0; segment < length(plan.segments); ++segment)
    executable_->run(segment, {addresses, saved, saved + saved_bytes(plan), scalars}, stream);
}

}  // namespace spotweld::api
