#include "cuda/launches.hpp"

#include <utility>

#include "base/check.hpp"
#include "base/environment.hpp"
#include "base/fingerprint.hpp"
#include "base/parse.hpp"
#include "cuda/chaining.hpp"
#include "cuda/jit/compile.hpp"
#include "cuda/skeletons/streaming.hpp"
#include "cuda/splitting.hpp"

namespace spotweld::cuda {
namespace {

/// Unpacks the conditions that a kernel cannot move as bits, and says whether it had any.
bool unpack_masks(Context& context, const Kernel& kernel) {
  std::vector<Buffer>& buffers = context.plan.buffers;
  const auto is_packed = [&](BufferId id) { return buffers[id].is_bits && !buffers[id].is_borrowed; };
  if (std::ranges::none_of(reads(kernel), is_packed) && std::ranges::none_of(writes(kernel), is_packed)) return false;
  const auto packs_masks = skeleton_for(context, {&kernel, 1}).packs_masks;
  const bool can_pack = packs_masks != nullptr && packs_masks(context, kernel);
  bool has_changed = false;
  const auto require = [&](BufferId id, bool in_order) {
    const Shape& shape = buffers[id].shape;
    if (!is_packed(id) ||
        (can_pack && in_order && rows(shape) == rows(kernel.shape) && channels(shape) == channels(kernel.shape)))
      return;
    buffers[id].is_bits = false;
    has_changed = true;
  };
  for_each_access(kernel, [&](const Access& access) { require(access.buffer, is_dense(access, kernel.shape)); });
  for (const Store& store : kernel.stores) require(store.buffer, store.strides.empty());
  return has_changed;
}

/// Packs a condition into bits if every kernel that has it walks it in order, eight channels or more at a time.
void pack_masks(Context& context) {
  KernelPlan& plan = context.plan;
  for (BufferId id = plan.externals; id < length(plan.buffers); ++id) {
    if (!plan.buffers[id].is_borrowed) plan.buffers[id].is_bits = plan.buffers[id].dtype == DType::Bool;
  }
  // Bytes take more registers than bits, so unpacking one mask may move a kernel to a skeleton that packs none.
  for (bool has_changed = true; std::exchange(has_changed, false);)
    for_each_kernel(plan, [&](const Kernel& kernel) { has_changed |= unpack_masks(context, kernel); });
  for (BufferId id = plan.externals; id < length(plan.buffers); ++id) {
    Buffer& buffer = plan.buffers[id];
    if (buffer.is_bits) buffer.bytes = rows(buffer.shape) * ceil_div(channels(buffer.shape), 64) * 8;
  }
}

/// Never below 2^30, so that no position among candidates, which older files hold, is taken for one.
int identify(const KernelPlan& plan, const Step& step, const Candidate& candidate) {
  std::string text = fmt::format("{} {}", step.skeleton, candidate.name);
  for (const BufferId id : touches(step)) {
    fmt::format_to(std::back_inserter(text), "; {} {}", name(plan.buffers[id].dtype),
                   fmt::join(plan.buffers[id].shape, " "));
  }
  return static_cast<int>(fingerprint(text) >> 34 | 1U << 30);
}

/// With the candidate that is the step's `own` choice, or else any of the `choices`, or else the one at `position`.
Launch launch_step(Context& context, const Step& step, int own, const std::vector<int>& choices, int position) {
  if (all_gather_of(step) != nullptr) return {.source = {.name = "spotweld_all_gather"}};
  int64_t bytes = 0;
  for (const BufferId id : touches(step))
    bytes += context.plan.buffers[id].partial ? 0 : context.plan.buffers[id].bytes;
  if (bytes > 8 << 20) context.reversed = !context.reversed;

  const Skeleton& skeleton = skeleton_of(step);
  if (skeleton.candidates == nullptr) return skeleton.launch(context, step, {});
  std::vector<Candidate> candidates = skeleton.candidates(context, step);
  std::ranges::stable_sort(candidates, {}, &Candidate::cycles);
  const auto identity = [&](const Candidate& candidate) { return identify(context.plan, step, candidate); };
  const auto is_chosen = [&](const Candidate& candidate) { return contains(choices, identity(candidate)); };
  auto tuned = own == 0 ? candidates.end() : std::ranges::find(candidates, own, identity);
  if (tuned == candidates.end() && !choices.empty()) tuned = std::ranges::find_if(candidates, is_chosen);
  const Candidate& chosen = tuned != candidates.end() ? *tuned : candidates[position % length(candidates)];
  Launch launch = skeleton.launch(context, step, chosen);
  launch.candidates = length(candidates);
  launch.choice = identity(chosen);
  launch.chosen = chosen;
  return launch;
}

bool has_kernel(const Launch& launch) { return !launch.source.text.empty(); }

/// For fitting the cost models, and for tests.
int default_position() {
  const std::string text = environment("SPOTWELD_TILE_RANK").value_or("0");
  const int position = parse_integer<int>(text).value_or(-1);
  check(position >= 0, R"(cuda: SPOTWELD_TILE_RANK must be a whole number, got "{}")", text);
  return position;
}

Selection lay_out(const KernelPlan& plan, const Hardware& hardware, const Tuning& tuning, int64_t max_parts) {
  Selection selection{plan};
  Context context{.plan = selection.plan,
                  .hardware = hardware,
                  .layouts = std::vector<PartLayout>(plan.buffers.size()),
                  .max_parts = max_parts};
  split_epilogues(context);
  for_each_kernel(selection.plan, [&](Kernel& kernel) { follow_stores(selection.plan, kernel); });
  pack_masks(context);
  chain_kernels(context);
  const int position = tuning.position.value_or(default_position());
  for (Segment& segment : selection.plan.segments) {
    for (Step& step : segment.steps) {
      if (!step.chained) step.skeleton = skeleton_for(context, step.kernels).name;
      const size_t index = selection.launches.size();
      const int own = index < tuning.choices.size() ? tuning.choices[index] : 0;
      selection.launches.push_back(launch_step(context, step, own, tuning.choices, position));
      selection.launches.back().shape.may_start_early = hardware.has_dependent_launch();
    }
  }
  allocate(selection.plan);
  return selection;
}

}  // namespace

Selection select_launches(const KernelPlan& plan, const Hardware& hardware, const Tuning& tuning) {
  // Trades parts, and with them parallelism, for workspace.
  for (int64_t max_parts = 1024;; max_parts /= 2) {
    Selection selection = lay_out(plan, hardware, tuning, max_parts);
    if (tuning.workspace_limit < 0 || selection.workspace_bytes() <= tuning.workspace_limit || max_parts == 1)
      return selection;
  }
}

TargetInfo target_info(const Hardware& hardware) {
  TargetInfo info{.operand_alignment = kTmaAlignment,
                  .argument_bytes = kMaxArgumentBytes,
                  .reduces_images = !hardware.portable,
                  .rates = hardware.rates};
  for (int type = 0; type <= static_cast<int>(DType::Float64); ++type) {
    const auto dtype = static_cast<DType>(type);
    const auto multiplies = [&](const Skeleton* row) { return row->multiplies && row->multiplies(hardware, dtype); };
    if (std::ranges::any_of(kSkeletons, multiplies)) info.tensor_core_types.push_back(dtype);
  }
  info.has_tf32 = !hardware.portable;
  info.swaps_tf32 = info.has_tf32 && hardware.has_wgmma();
  return info;
}

void build(std::span<Selection> all, const Hardware& hardware, Device* device) {
  std::vector<Source> sources;
  for (const Selection& selection : all) {
    for (const Launch& launch : selection.launches) {
      if (has_kernel(launch)) sources.push_back(launch.source);
    }
  }
  const auto binaries = compile(sources, hardware.architecture());

  std::optional<Device::Scope> scope;
  if (device != nullptr) scope.emplace(*device);
  auto binary = binaries.begin();
  for (Selection& selection : all) {
    for (const Launch& launch : selection.launches) {
      const auto& own = selection.binaries.emplace_back(has_kernel(launch) ? *binary++ : nullptr);
      if (device == nullptr) continue;
      selection.functions.push_back(own ? device->load(own, launch.source.name, launch.shape.shared_bytes)
                                        : Function{});
    }
  }
}

}  // namespace spotweld::cuda
