#include "cuda/skeletons/strip.hpp"

#include "base/check.hpp"
#include "cuda/skeletons/costs.hpp"
#include "cuda/skeletons/traffic.hpp"

namespace spotweld::cuda {

Term term_of(const Kernel& kernel) {
  if (const auto* convolution = std::get_if<Convolution>(&kernel.core)) return convolution->products[0];
  const auto* gradient = std::get_if<WeightGradient>(&kernel.core);
  return gradient != nullptr ? Term{.window = gradient->window, .groups = gradient->groups} : Term{};
}

GroupedCore::GroupedCore(const Kernel& kernel)
    : gradient(std::get_if<WeightGradient>(&kernel.core)),
      x(gradient != nullptr ? gradient->x : std::get<Convolution>(kernel.core).products[0].x),
      window(static_window(term_of(kernel))),
      output(gradient != nullptr ? gradient->dy.shape
             : window.is_matrix  ? with_channels(x.shape, channels(kernel.shape))
                                 : kernel.shape),
      groups(term_of(kernel).groups),
      group{to_index(channels(x.shape) / groups), to_index(channels(output) / groups)} {}

std::vector<int64_t> strip_pitches(const Context& context, const Kernel& kernel, int width) {
  const Routes routes = routes_of(context, kernel, matrix_of(kernel), width);
  // Without a window, all rows are one line.
  const bool has_lines = !kernel.has_core() || !term_of(kernel).window.empty();
  std::vector<int64_t> pitches;
  const auto add = [&](const Access& port, Route route, bool is_load) {
    int64_t& pitch = pitches.emplace_back(-1);
    if (port.buffer < 0 || route != (width == 1 ? Route::kElement : Route::kVector)) return;
    if (const DType dtype = context.plan.dtype(port); !is_half(dtype) && dtype != DType::Float32) return;
    const bool is_per_line = is_load && has_lines && port.guards.empty() && port.strides.end()[-2] == 0;
    pitch = row_pitch(port, kernel.shape).value_or(is_per_line ? 0 : -1);
    if (pitch >= 1 << 30) pitch = -1;
  };
  for (const Access& load : sources(kernel)) add(load, routes.loads[pitches.size()], true);
  for (int i = 0; i < length(kernel.stores); ++i) add(destination(kernel, kernel.stores[i]), routes.stores[i], false);
  return pitches;
}

Effort strip_effort(const Context& context, const Kernel& kernel, int width, int64_t strips, int64_t pixels_each) {
  const Routes routes = routes_of(context, kernel, matrix_of(kernel), width);
  const std::vector<int64_t> pitches = strip_pitches(context, kernel, width);
  const int64_t pixels = strips * pixels_each;
  Effort effort{.registers = std::min<int64_t>(length(kernel.program.code), 12)};
  double each = width * instructions(kernel.program);
  const std::vector<Access> loads = sources(kernel);
  for (int i = 0; i < length(loads); ++i) {
    const Route route = routes.loads[i];
    if (is_column(route)) {
      effort.registers += width;
    } else if (pitches[i] == 0) {
      effort.registers += (strips + 1) * width;
      each += 2;
    } else if (pitches[i] > 0 || (loads[i].buffer >= 0 && context.plan.buffers[loads[i].buffer].is_bits)) {
      effort.registers += 1 + pixels * ceil_div(int64_t{width} * size_of(context.plan.dtype(loads[i])), 4);
      each += 1 + width;
    } else {
      effort.registers += 4 + pixels * width;
      each += route == Route::kVector ? 12 + width : 12 * width;
    }
  }
  for (int i = 0; i < length(kernel.stores); ++i) {
    if (kernel.stores[i].buffer < 0) continue;
    const bool has_pitch = pitches[loads.size() + i] > 0;
    effort.registers += has_pitch ? 2 : 4 + pixels;
    each += has_pitch ? 1 : 12 * width;
  }
  for (const Reduction& reduction : kernel.reductions) {
    const int fields = part_fields(reduction);
    effort.registers += int64_t{fields} * width;
    each += fields * width;
  }
  effort.instructions = each * static_cast<double>(pixels);
  return effort;
}

std::string add_program(Arguments& arguments, const Context& context, const Kernel& kernel, int width,
                        std::string_view type, std::string_view name) {
  const ProgramCode program(context, kernel, matrix_of(kernel), routes_of(context, kernel, matrix_of(kernel), width));
  std::string pitches;
  for (const int64_t pitch : strip_pitches(context, kernel, width)) pitches += fmt::format(", {}", pitch);
  arguments.add(fmt::format("Pitched<{}{}>", type, pitches), name, program.fields);
  return program.definition(type);
}

std::string add_epilogue(Arguments& arguments, Context& context, const Kernel& kernel, int width, int64_t parts) {
  context.set_parts(kernel, parts);
  const Access& w = std::get<Convolution>(kernel.core).products[0].w.access;
  const DType dtype = context.plan.dtype(w);
  arguments.add_pointer(fmt::format("const {}", type_name(dtype)), "w", w.buffer, w.offset * size_of(dtype));
  return add_program(arguments, context, kernel, width, "Epilogue", "epilogue");
}

double strip_kernel_time(const KernelPlan& plan, const Step& step, const Launch& launch, const Hardware& hardware) {
  const Irregular moved(plan, step.kernels[0]);
  return 6 + 1.1 * launch.chosen.cycles / hardware.cycles_per_microsecond +
         (moved.transposed_loads + moved.transposed_stores) / 2.6e5;
}

}  // namespace spotweld::cuda
