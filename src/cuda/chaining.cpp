#include "cuda/chaining.hpp"

#include "cuda/prologues.hpp"
#include "cuda/relaying.hpp"
#include "cuda/skeletons/streaming.hpp"

namespace spotweld::cuda {
namespace {

/// The kernels as one step, if the skeleton takes them so.
std::optional<Step> chain(const Context& context, const Skeleton& skeleton, std::vector<Kernel> kernels,
                          std::span<const Kernel> more) {
  kernels.insert(kernels.end(), more.begin(), more.end());
  if (!skeleton.accepts(context, kernels)) return {};
  return Step{.kernels = std::move(kernels), .chained = true, .skeleton = skeleton.name};
}

/// Appends a weight gradient to `host` if it is between that step's first store and a narrow tensor.
bool append(const Context& context, Step& host, const Step& gradient, const Operand& wide, const Operand& narrow) {
  const Kernel& first = host.kernels[0];
  if (first.stores.empty() || first.stores[0].buffer != wide.access.buffer || wide.access.offset != 0) return false;
  if (channels(first.shape) != channels(wide.shape) || rows(first.shape) != rows(wide.shape)) return false;
  const auto* convolution = std::get_if<Convolution>(&first.core);
  if (convolution == nullptr || context.plan.dtype(convolution->products[0].x) != context.plan.dtype(narrow))
    return false;
  std::optional<Step> both = chain(context, kHopperConv, host.kernels, gradient.kernels);
  // Beside a weight gradient a convolution has no halo, and less shared memory. A deep one may lose more than it gains.
  constexpr double kDoubt = 1.5;
  if (!both || least_cycles(context, kHopperConv, *both) >
                   kDoubt * (least_cycles(context, kHopperConv, host) + least_cycles(context, kHopperWgrad, gradient)))
    return false;
  host = *std::move(both);
  return true;
}

/// Moves a weight gradient into the step of the convolution that makes its wide operand.
std::vector<Step> fuse_wgrads(const Context& context, std::vector<Step> old) {
  std::vector<int> written_at(context.plan.buffers.size(), -1);
  std::vector<Step> steps;
  for (Step& step : old) {
    int at = length(steps);
    const auto* gradient = std::get_if<WeightGradient>(&step.kernels[0].core);
    if (gradient != nullptr && gradient->window.empty() && kHopperWgrad.accepts(context, step.kernels)) {
      const auto [older, newer] = std::minmax(gradient->x, gradient->dy, [&](const Operand& a, const Operand& b) {
        return written_at[a.access.buffer] < written_at[b.access.buffer];
      });
      const int host = written_at[newer.access.buffer];
      if (host > written_at[older.access.buffer] && append(context, steps[host], step, newer, older)) at = host;
    }
    for (const Kernel& kernel : step.kernels) {
      for (const BufferId id : writes(kernel)) written_at[id] = at;
    }
    if (at == length(steps)) steps.push_back(std::move(step));
  }
  return steps;
}

bool feeds(const Kernel& from, const Kernel& to) {
  return std::ranges::any_of(writes(from), [&](BufferId id) { return contains(reads(to), id); });
}

bool feeds(const Step& from, const Step& to) {
  return std::ranges::any_of(from.kernels, [&](const Kernel& writer) {
    return std::ranges::any_of(to.kernels, [&](const Kernel& reader) { return feeds(writer, reader); });
  });
}

bool is_plain(const Step& step) { return !step.kernels.empty() && !step.kernels[0].has_core() && !step.chained; }

/// A step between two layers that only prepares weights moves in front of their chain.
std::vector<Step> chain_layers(const Context& context, std::vector<Step> old) {
  std::vector<Step> steps;
  for (Step& step : old) {
    int host = length(steps) - 1;
    if (host > 0 && is_plain(steps[host]) && !feeds(steps[host - 1], steps[host])) --host;
    if (host >= 0 && !is_plain(steps[host]) && !is_plain(step)) {
      if (auto layers = chain(context, kHopperChain, steps[host].kernels, step.kernels)) {
        step = *std::move(layers);
        steps.erase(steps.begin() + host);
      }
    }
    steps.push_back(std::move(step));
  }
  return steps;
}

/// Takes a reduction, its finisher and their user out of three neighbouring steps.
std::optional<Step> take_passes(const Context& context, std::span<Step, 3> steps) {
  for (auto reduce = steps[0].kernels.begin(); reduce != steps[0].kernels.end(); ++reduce) {
    const auto follows = [&](const Kernel& kernel) { return feeds(*reduce, kernel); };
    if (reduce->reductions.empty() || std::ranges::count_if(steps[1].kernels, follows) != 1) continue;
    const auto finish = std::ranges::find_if(steps[1].kernels, follows);
    const auto apply =
        std::ranges::find_if(steps[2].kernels, [&](const Kernel& kernel) { return feeds(*finish, kernel); });
    if (apply == steps[2].kernels.end()) continue;
    std::optional<Step> passes = chain(context, kCooperative, {*reduce, *finish}, {&*apply, 1});
    if (!passes) continue;
    steps[0].kernels.erase(reduce);
    steps[1].kernels.erase(finish);
    steps[2].kernels.erase(apply);
    return passes;
  }
  return {};
}

/// One element without a core, which any thread can compute on the side.
bool is_single(const KernelPlan& plan, const Kernel& kernel) {
  return !kernel.has_core() && elements(kernel.shape) == 1 && kernel.reductions.empty() && !merges_parts(plan, kernel);
}

/// What else the first two steps hold runs before the passes, or beside them if it is a single element.
std::vector<Step> join_passes(const Context& context, std::vector<Step> steps) {
  for (int at = 0; at + 2 < length(steps); ++at) {
    const std::span<Step, 3> three(&steps[at], 3);
    if (!std::ranges::all_of(three, is_plain)) continue;
    std::optional<Step> passes = take_passes(context, three);
    if (!passes) continue;
    for (Step& step : three.first<2>()) {
      std::erase_if(step.kernels, [&](const Kernel& kernel) {
        const auto waits = [&](const Kernel& other) { return &other != &kernel && feeds(kernel, other); };
        if (!is_single(context.plan, kernel) || std::ranges::any_of(passes->kernels, waits) ||
            std::ranges::any_of(three[1].kernels, waits))
          return false;
        passes->kernels.push_back(kernel);
        return true;
      });
    }
    at += 2;
    steps.insert(steps.begin() + at, *std::move(passes));
  }
  std::erase_if(steps, [](const Step& step) { return step.kernels.empty(); });
  return steps;
}

/// A reduction, with the kernels of the next steps that can follow it row by row. They leave their steps.
std::optional<Step> take_rows(const Context& context, const Kernel& first, std::span<Step> next) {
  std::optional<Step> rows = chain(context, kRowwise, {}, {&first, 1});
  std::vector<const Kernel*> taken;
  std::vector<const Kernel*> left;
  for (const Step& step : next) {
    for (const Kernel& kernel : rows ? step.kernels : std::span<const Kernel>()) {
      const auto is_large = [&](BufferId id) {
        return elements(context.plan.buffers[id].shape) >= elements(first.shape);
      };
      const auto shares = [&](const Kernel& member) {
        return feeds(member, kernel) || std::ranges::any_of(reads(kernel), [&](BufferId id) {
                 return is_large(id) && contains(reads(member), id);
               });
      };
      const bool waits = std::ranges::any_of(left, [&](const Kernel* other) { return feeds(*other, kernel); });
      auto longer = waits || step.chained || std::ranges::none_of(rows->kernels, shares)
                        ? std::nullopt
                        : chain(context, kRowwise, rows->kernels, {&kernel, 1});
      (longer ? taken : left).push_back(&kernel);
      if (longer) rows = std::move(longer);
    }
  }
  // The results of a row exist only inside the launch.
  const auto is_finished = [&](const Kernel& kernel) {
    return !reduces_along_rows(kernel) || std::ranges::all_of(kernel.reductions, [&](const Reduction& reduction) {
      return std::ranges::any_of(taken,
                                 [&](const Kernel* member) { return contains(reads(*member), reduction.buffer); });
    });
  };
  if (!rows || std::ranges::none_of(rows->kernels, reduces_along_rows) ||
      !std::ranges::all_of(rows->kernels, is_finished))
    return {};
  // A small matrix is not worth one more launch.
  constexpr int64_t kLarge = 1 << 21;
  const auto is_taken = [&](const Kernel& kernel) { return contains(taken, &kernel); };
  const auto is_spared = [&](const Step& step) {
    return !step.kernels.empty() && std::ranges::all_of(step.kernels, is_taken);
  };
  if (elements(first.shape) < kLarge && std::ranges::none_of(next, is_spared)) return {};
  for (Step& step : next) std::erase_if(step.kernels, is_taken);
  return rows;
}

std::vector<Step> join_rows(const Context& context, std::vector<Step> steps) {
  constexpr int kReach = 8;
  const auto has_rows = [](const Step& step) { return std::ranges::any_of(step.kernels, reduces_along_rows); };
  for (int at = 0; at < length(steps); ++at) {
    for (int i = length(steps[at].kernels) - 1; i >= 0 && !steps[at].chained; --i) {
      const auto near = std::span(steps).subspan(at, std::min(kReach, length(steps) - at));
      if (steps[at].kernels[i].reductions.empty() || std::ranges::none_of(near, has_rows)) continue;
      std::optional<Step> rows = take_rows(context, steps[at].kernels[i], near.subspan(1));
      if (!rows) continue;
      steps[at].kernels.erase(steps[at].kernels.begin() + i);
      steps.insert(steps.begin() + at + 1, *std::move(rows));
    }
  }
  std::erase_if(steps, [](const Step& step) { return step.kernels.empty(); });
  return steps;
}

/// Joins a depthwise convolution with the weight gradient before it, where that pays.
void join_depthwise(const Context& context, std::vector<Step>& steps) {
  const auto is_own = [&](const Step& step) {
    return !step.kernels.empty() && kDepthwise.accepts(context, step.kernels);
  };
  const auto cycles = [&](const Step& step) { return least_cycles(context, kDepthwise, step); };
  for (int at = 1; at < length(steps); ++at) {
    Step& last = steps[at - 1];
    Step& step = steps[at];
    if (!is_own(step) || !is_own(last) || feeds(last, step)) continue;
    auto both = chain(context, kDepthwise, step.kernels, last.kernels);
    if (!both) both = chain(context, kDepthwise, last.kernels, step.kernels);
    if (!both || cycles(*both) >= cycles(last) + cycles(step)) continue;
    step = *std::move(both);
    last.kernels.clear();
  }
  std::erase_if(steps, [](const Step& step) { return step.kernels.empty(); });
}

}  // namespace

void chain_kernels(Context& context) {
  for (Segment& segment : context.plan.segments) {
    segment.steps = chain_layers(context, fuse_wgrads(context, std::move(segment.steps)));
    segment.steps = join_rows(context, std::move(segment.steps));
    join_depthwise(context, segment.steps);
  }
  add_prologues(context);
  for (Segment& segment : context.plan.segments) join_relays(context, segment.steps);
  if (context.hardware.is_shared) return;
  for (Segment& segment : context.plan.segments) segment.steps = join_passes(context, std::move(segment.steps));
}

}  // namespace spotweld::cuda
