// The host's side of kernels/pooling.cuh, resampling.cuh and portable.cuh.
#include "base/check.hpp"
#include "cuda/skeletons/streaming.hpp"

namespace spotweld::cuda {
namespace {

void add_operand(Arguments& fields, std::string_view name, const KernelPlan& plan, const Operand& operand) {
  const DType dtype = plan.dtype(operand);
  fields.add_pointer(fmt::format("const {}", type_name(dtype)), name, operand.access.buffer,
                     operand.access.offset * size_of(dtype));
}

/// What `tap_input` reads. The products of one kernel have the same fields, so the rank is that of its `output`.
void add_image(Arguments& fields, const Operand& x, const Shape& output) {
  const Volume size = as_volume(x.shape);
  const Volume strides = as_volume(x.access.strides, 0);
  check_fits_index(rows(x.shape));
  const Extent extent{to_index(size.n), to_index(size.h), to_index(size.w)};
  fields.add("image", Image{extent, to_index(size.c), {strides.n, strides.h, strides.w}});
  if (output.size() != 5) return;
  fields.add("depths", make_depths(output[1], size.d));
  fields.add("i64", "slice_stride", strides.d);
}

Arguments product_arguments(const KernelPlan& plan, const Product& product, const Shape& output) {
  Arguments fields;
  add_image(fields, product.x, output);
  add_operand(fields, "x", plan, product.x);
  add_operand(fields, "w", plan, product.w);
  fields.add("depth", make_divisor(channels(product.x.shape) / product.groups));
  return fields;
}

/// Of the patches that cover a plane. A matrix product has no use for it, and any rank.
PixelGrid grid_of(const Shape& shape, int64_t height = 1, int64_t width = 1) {
  if (shape.size() < 3 || shape.size() > 5) return make_grid(1, 1);
  return make_grid(ceil_div(as_volume(shape).h, height), ceil_div(as_volume(shape).w, width));
}

CoreCode code(const Context&, const Kernel&, std::monostate, int) { return {}; }

CoreCode code(const Context& context, const Kernel& kernel, const Pooling& pooling, int width) {
  const Kernel inner{
      .shape = pooling.input, .real = kernel.real, .program = pooling.prologue, .stores = {{pooling.value}}};
  const Matrix matrix{pooling.input, length(pooling.input) - 1};
  const ProgramCode prologue(context, inner, matrix, routes_of(context, inner, matrix, width));
  Arguments fields;
  fields.add("output", grid_of(kernel.shape));
  fields.add("input", make_extent(pooling.input));
  if (pooling.window.size() == 3) fields.add("depths", make_depths(kernel.shape[1], pooling.input[1]));
  fields.add("Prologue", "prologue", prologue.fields);
  return {.name = pooling.maximum ? "max_pool" : "sum_pool",
          .header = "pooling.cuh",
          .definitions = prologue.definition("Prologue"),
          .type = fmt::format("Pooling<CoreArguments, {}, {}>", to_source(static_window({pooling.window})),
                              pooling.maximum),
          .fields = fields};
}

std::array<int64_t, 2> pooling_patch(const Kernel& kernel) {
  const auto [d, h, w] = as_volume(std::get<PoolingGradient>(kernel.core).window);
  const bool fits = h.stride * w.stride <= 4 && h.span() * w.span() <= 9 && kernel.real == DType::Float32;
  return fits ? std::array{h.stride, w.stride} : std::array<int64_t, 2>{1, 1};
}

CoreCode code(const Context& context, const Kernel& kernel, const PoolingGradient& gradient, int /*width*/) {
  const KernelPlan& plan = context.plan;
  const auto [height, width] = pooling_patch(kernel);
  const StaticWindow window = static_window({gradient.window});
  const bool by_patch = height == window.h.stride && width == window.w.stride;
  Arguments fields;
  fields.add("patches", grid_of(kernel.shape, height, width));
  fields.add("input", make_extent(kernel.shape));
  fields.add("output", make_extent(gradient.dy.shape));
  if (window.rank == 3) fields.add("depths", make_depths(kernel.shape[1], gradient.dy.shape[1]));
  fields.add("channels", to_index(channels(kernel.shape)));
  add_operand(fields, "dy", plan, gradient.dy);
  add_operand(fields, gradient.argmax ? "argmax" : "unused", plan, gradient.argmax.value_or(gradient.dy));
  return {.name = gradient.argmax ? "max_pool_grad" : "sum_pool_grad",
          .header = "pooling.cuh",
          .type = fmt::format("PoolingGradient<CoreArguments, {}, {}>", to_source(window), by_patch),
          .fields = fields};
}

std::array<int64_t, 2> resampling_patch(const Kernel& kernel) {
  const auto& [axes, transposed] = static_cast<const Resample&>(std::get<Resampling>(kernel.core));
  const auto is_area = [](const AxisMap& axis) { return axis.sampler.kind == Sampling::Area; };
  const int width = transposed || std::ranges::any_of(axes, is_area) ? 1 : 2;
  // Neighbouring areas share hardly a tap, and there are few of them.
  const bool shares = transposed || !is_area(axes[0]);
  const bool fits =
      kernel.real == DType::Float32 && live_values(kernel, 3, kVectorWidth, 2 * width) <= kRoomForTwoBlocks;
  return shares && fits ? std::array<int64_t, 2>{2, width} : std::array<int64_t, 2>{1, 1};
}

CoreCode code(const Context& context, const Kernel& kernel, const Resampling& resampling, int /*width*/) {
  const auto [height, width] = resampling_patch(kernel);
  const auto sampler = [&](int axis) {
    constexpr std::array kKinds{"Nearest", "Linear", "Area"};
    const auto [kind, centered, in_fp64] = resampling.axes[axis].sampler;
    return fmt::format("Sampler{{.kind = Sampling::{}, .centered = {}, .in_fp64 = {}}}", kKinds[static_cast<int>(kind)],
                       centered, in_fp64);
  };
  Arguments fields;
  fields.add("patches", grid_of(kernel.shape, height, width));
  fields.add("output", make_extent(kernel.shape));
  fields.add("down", resampling.axes[0]);
  fields.add("across", resampling.axes[1]);
  const Strides& strides = resampling.x.access.strides;
  const int size = size_of(context.plan.dtype(resampling.x));
  fields.add("i64", "image_stride", strides[0]);
  fields.add("line_pitch", to_index(strides[1] * size));
  fields.add("pixel_pitch", to_index(strides[2] * size));
  add_operand(fields, "x", context.plan, resampling.x);
  return {.name = resampling.transposed ? "resample_grad" : "resample",
          .header = "resampling.cuh",
          .type = fmt::format("Resampling<CoreArguments, {}, {}, {}, {}, {}>", sampler(0), sampler(1),
                              resampling.transposed, height, width),
          .fields = fields};
}

CoreCode code(const Context& context, const Kernel& kernel, const Convolution& convolution, int /*width*/) {
  const KernelPlan& plan = context.plan;
  const Product& first = convolution.products[0];
  Arguments fields;
  fields.add("output", grid_of(kernel.shape));
  // Of one batch, and of one group.
  fields.add("tiles", make_divisor(ceil_div(rows(kernel.shape) / first.batches, kPortableTile)));
  fields.add("rows", to_index(rows(kernel.shape) / first.batches));
  fields.add("channels", make_divisor(channels(kernel.shape) / first.groups));
  std::vector<std::string> windows;
  for (const Product& product : convolution.products) {
    check_fits_index(taps(product.window) * channels(product.x.shape));
    windows.push_back(to_source(static_window(product)));
    fields.add("products[]", product_arguments(plan, product, kernel.shape));
  }
  return {.name = "portable_conv",
          .header = "portable.cuh",
          .type = fmt::format("PortableConv<{}, CoreArguments, {}, {}>", type_name(plan.dtype(first.x)),
                              first.groups > 1, fmt::join(windows, ", ")),
          .fields = fields};
}

CoreCode code(const Context& context, const Kernel& kernel, const WeightGradient& gradient, int /*width*/) {
  const KernelPlan& plan = context.plan;
  Arguments fields;
  add_image(fields, gradient.x, gradient.dy.shape);
  add_operand(fields, "x", plan, gradient.x);
  add_operand(fields, "dy", plan, gradient.dy);
  fields.add("channels", make_divisor(channels(gradient.x.shape) / gradient.groups));  // Of one group.
  fields.add("group_filters", make_divisor(kernel.shape[0] / gradient.groups));
  fields.add("output", grid_of(gradient.dy.shape));
  fields.add("pixels", to_index(rows(gradient.dy.shape)));
  fields.add("pixels_per_slice", to_index(pixels_per_slice(context, kernel)));
  fields.add("filters", to_index(kernel.shape[0]));
  fields.add("i64", "dy_pitch", row_pitch(gradient.dy.access, gradient.dy.shape).value_or(0));
  return {.name = "portable_wgrad",
          .header = "portable.cuh",
          .type = fmt::format("PortableWgrad<{}, CoreArguments, {}, {}>", type_name(plan.dtype(gradient.x)),
                              gradient.groups > 1, to_source(static_window({gradient.window}))),
          .fields = fields};
}

CoreCode code(const Context&, const Kernel&, const AllGather&, int) { fail("cuda: an all-gather has no kernel"); }

}  // namespace

Arguments direct_arguments(const KernelPlan& plan, const Kernel& kernel) {
  Arguments fields;
  fields.add("output", grid_of(kernel.shape));
  fields.add("outs", to_index(channels(kernel.shape)));
  fields.add("product", product_arguments(plan, std::get<Convolution>(kernel.core).products[0], kernel.shape));
  return fields;
}

CoreCode core_code(const Context& context, const Kernel& kernel, int width) {
  CoreCode result = std::visit([&](const auto& core) { return code(context, kernel, core, width); }, kernel.core);
  if (kernel.has_core()) result.definitions += result.fields.definition("CoreArguments");
  return result;
}

std::optional<Patches> patches_of(const Kernel& kernel) {
  const Shape& shape = kernel.shape;
  if (const auto* convolution = std::get_if<Convolution>(&kernel.core)) {
    const int64_t batches = convolution->products[0].batches;
    return Patches{batches * round_up(rows(shape) / batches, kPortableTile) / kPortableRows, kPortableRows};
  }
  const bool resamples = std::holds_alternative<Resampling>(kernel.core);
  if (!resamples && !std::holds_alternative<PoolingGradient>(kernel.core)) return {};
  const auto [height, width] = resamples ? resampling_patch(kernel) : pooling_patch(kernel);
  const auto [n, d, h, w, c] = as_volume(shape);
  return Patches{n * d * ceil_div(h, height) * ceil_div(w, width), to_index(height * width)};
}

int64_t pixels_per_slice(const Context& context, const Kernel& kernel) {
  const int64_t tiles =
      ceil_div(kernel.shape[0], kPortableTile) * ceil_div(elements(kernel.shape) / kernel.shape[0], kPortableTile);
  const int64_t slices =
      std::clamp<int64_t>(int64_t{2} * context.hardware.multiprocessors / tiles, 1, context.max_parts);
  return round_up(ceil_div(rows(std::get<WeightGradient>(kernel.core).dy.shape), slices), kPortableDepth);
}

}  // namespace spotweld::cuda
