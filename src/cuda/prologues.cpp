#include "cuda/prologues.hpp"

#include <utility>

#include "cuda/skeletons/prologue.hpp"
#include "cuda/skeletons/table.hpp"
#include "cuda/skeletons/traffic.hpp"
#include "cuda/switches.hpp"

namespace spotweld::cuda {
namespace {

struct Reader {
  Step* step;
  int segment;
};

/// Whether all that a kernel does is to compute one internal tensor.
bool only_computes(const KernelPlan& plan, const Kernel& kernel) {
  return !kernel.has_core() && kernel.reductions.empty() && kernel.stores.size() == 1 &&
         kernel.stores[0].strides.empty() && kernel.stores[0].buffer >= plan.externals &&
         kernel.real == DType::Float32 && !merges_parts(plan, kernel);
}

/// Whether a step reads the result of its last prologue only as operands that it computes.
bool reads_only_operands(const Step& step) {
  const Kernel& prologue = step.kernels.back();
  int others = 0;
  for (const Kernel& kernel : step.kernels) {
    for_each_access(kernel,
                    [&](const Access& access) { others += access.buffer == prologue.stores[0].buffer ? 1 : 0; });
    const auto take = [&](const Operand& operand) {
      others -= prologue_of(step.kernels, operand) == &prologue ? 1 : 0;
    };
    if (const auto* convolution = std::get_if<Convolution>(&kernel.core)) {
      for (const Product& product : convolution->products) take(product.x);
    } else if (const auto* gradient = std::get_if<WeightGradient>(&kernel.core)) {
      take(gradient->x);
      take(gradient->dy);
    }
  }
  return others == 0;
}

/// Has a kernel compute one of its loads, as the maker of that tensor does.
void substitute(Kernel& kernel, int load, const Kernel& maker) {
  const Program outer = std::exchange(kernel.program, {.core_results = kernel.program.core_results});
  const Program& inner = maker.program;
  std::vector<Register> of_outer(outer.registers());
  std::vector<Register> of_inner(inner.registers());
  const auto append = [&](auto member, const Program& from, Register first, std::vector<Register>& renamed) {
    for (int i = 0; i < length(from.*member); ++i) {
      if (&from == &outer && first + i == outer.first_load() + load) continue;
      renamed[first + i] = kernel.program.registers();
      (kernel.program.*member).push_back((from.*member)[i]);
    }
  };
  const auto merge = [&](auto member, auto first) {
    append(member, inner, (inner.*first)(), of_inner);
    append(member, outer, (outer.*first)(), of_outer);
  };
  merge(&Program::loads, &Program::first_load);
  merge(&Program::indices, &Program::first_index);
  merge(&Program::scalars, &Program::first_scalar);
  merge(&Program::constants, &Program::first_constant);
  merge(&Program::code, &Program::first_instruction);
  of_outer[outer.first_load() + load] = of_inner[maker.stores[0].value];
  for (int i = 0; i < length(kernel.program.code); ++i) {
    auto& [op, args, dtype] = kernel.program.code[i];
    for (int arg = 0; arg < arity(op); ++arg) args[arg] = (i < length(inner.code) ? of_inner : of_outer)[args[arg]];
  }
  for (Store& store : kernel.stores) store.value = of_outer[store.value];
  for (Reduction& reduction : kernel.reductions) reduction.value = of_outer[reduction.value];
}

/// Whether a kernel does no more than to mask a tensor like its result, as a ReLU's backward does.
bool only_masks(const KernelPlan& plan, const Kernel& kernel) {
  const std::vector<Access>& loads = kernel.program.loads;
  const auto is_mask = [&](const Access& load) { return plan.buffers[load.buffer].is_bits; };
  const auto is_alike = [&](const Access& load) {
    const Buffer& buffer = plan.buffers[load.buffer];
    return buffer.dtype == plan.buffers[kernel.stores[0].buffer].dtype && buffer.aligned && load.offset == 0 &&
           is_dense(load, kernel.shape);
  };
  const auto selects = [](const Instruction& instruction) {
    return instruction.op == Op::Select || instruction.op == Op::Cast;
  };
  return loads.size() == 2 && std::ranges::all_of(kernel.program.code, selects) &&
         std::ranges::any_of(loads, is_mask) && std::ranges::any_of(loads, is_alike);
}

class Inliner {
 public:
  explicit Inliner(Context& context) : context_(context), plan_(context.plan), readers_(plan_.buffers.size()) {
    for (int segment = 0; segment < length(plan_.segments); ++segment) {
      for (Step& step : plan_.segments[segment].steps) {
        for (const Kernel& kernel : step.kernels) {
          for (const BufferId id : reads(kernel)) {
            if (readers_[id].empty() || readers_[id].back().step != &step) readers_[id].push_back({&step, segment});
          }
        }
      }
    }
  }

  void run() {
    if (forced_ == false) return;
    for (int segment = 0; segment < length(plan_.segments); ++segment) {
      std::vector<Step>& steps = plan_.segments[segment].steps;
      for (Step& step : steps) {
        for (int i = length(step.kernels) - 1; i >= 0 && !step.chained; --i) {
          if (only_computes(plan_, step.kernels[i]) &&
              give_to_readers(step.kernels[i], segment, step.kernels.size() == 1))
            step.kernels.erase(step.kernels.begin() + i);
        }
      }
    }
    for (Segment& segment : plan_.segments)
      std::erase_if(segment.steps, [](const Step& step) { return step.kernels.empty(); });
  }

 private:
  /// The caller may overwrite an external buffer that backward did not read, and no other tensor is worth saving.
  [[nodiscard]] bool can_run_in_backward(const Kernel& kernel) const {
    return kernel.program.scalars.empty() && std::ranges::all_of(reads(kernel), [&](BufferId id) {
             return readers_[id].back().segment > 0 ||
                    (id >= plan_.externals && is_negligible(plan_.buffers[id], kernel));
           });
  }

  [[nodiscard]] std::optional<Step> with_prologue(const Step& step, const Kernel& kernel) const {
    if (step.kernels.empty() || !step.kernels[0].has_core()) return {};
    const Skeleton& skeleton = step.chained ? skeleton_of(step) : skeleton_for(context_, step.kernels);
    if (!skeleton.takes_prologues) return {};
    Step longer{.kernels = step.kernels, .chained = true, .skeleton = skeleton.name};
    Kernel& host = longer.kernels[0];
    const auto load = std::ranges::find(host.program.loads, destination(kernel, kernel.stores[0]));
    if (load != host.program.loads.end() && host.shape == kernel.shape && only_masks(plan_, kernel))
      substitute(host, static_cast<int>(load - host.program.loads.begin()), kernel);
    if (contains(touches(longer), kernel.stores[0].buffer)) {
      longer.kernels.push_back(kernel);
      if (!reads_only_operands(longer)) return {};
    }
    return skeleton.accepts(context_, longer.kernels) ? std::optional(longer) : std::nullopt;
  }

  bool give_to_readers(const Kernel& kernel, int segment, bool is_alone) {
    const std::vector<Reader>& readers = readers_[kernel.stores[0].buffer];
    if (readers.empty() || (readers.back().segment > segment && !can_run_in_backward(kernel))) return false;
    std::vector<Step> longer;
    for (const Reader& reader : readers) {
      std::optional<Step> step = with_prologue(*reader.step, kernel);
      if (!step) return false;
      longer.push_back(*std::move(step));
    }

    const double microseconds = streaming_time(plan_, {{kernel}}) - (is_alone ? 0 : 1);
    const double spared = 1.15 * microseconds * context_.hardware.cycles_per_microsecond;
    double added = 0;
    for (int i = 0; i < length(readers); ++i) added -= least_cycles(context_, skeleton_of(longer[i]), *readers[i].step);
    Buffer& buffer = plan_.buffers[kernel.stores[0].buffer];
    const int64_t bytes = std::exchange(buffer.bytes, 0);
    for (const Step& step : longer) added += least_cycles(context_, skeleton_of(step), step);
    constexpr double kDoubt = 1.2;  // A pass is sure to run at the memory's rate.
    if (!forced_.value_or(kDoubt * added < spared)) {
      buffer.bytes = bytes;
      return false;
    }
    buffer.is_inlined = true;
    for (int i = 0; i < length(readers); ++i) *readers[i].step = std::move(longer[i]);
    return true;
  }

  Context& context_;
  KernelPlan& plan_;
  std::vector<std::vector<Reader>> readers_;  ///< For each buffer, in order.
  std::optional<bool> forced_ = forced_choice("SPOTWELD_PROLOGUES");
};

}  // namespace

void add_prologues(Context& context) { Inliner(context).run(); }

}  // namespace spotweld::cuda
