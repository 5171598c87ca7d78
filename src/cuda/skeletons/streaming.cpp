#include "cuda/skeletons/streaming.hpp"

#include <bit>
#include <limits>
#include <map>

#include "base/check.hpp"
#include "cuda/skeletons/traffic.hpp"

namespace spotweld::cuda {
namespace {

/// The columns of a thread that merges a split sum's parts: 16 bytes of fp32.
constexpr int kSplitSumWidth = 4;

bool is_contraction(const Kernel& kernel) {
  return std::holds_alternative<Convolution>(kernel.core) || std::holds_alternative<WeightGradient>(kernel.core);
}

/// Gathering a window's taps or single bytes, or summing in fp64, takes more registers than two blocks could have.
bool has_large_core(const KernelPlan& plan, const Kernel& kernel) {
  const auto* convolution = std::get_if<Convolution>(&kernel.core);
  const auto is_large = [&](const Product& product) {
    return !product.window.empty() || is_quantized(plan.dtype(product.x));
  };
  return (convolution != nullptr && std::ranges::any_of(convolution->products, is_large)) ||
         (is_contraction(kernel) && kernel.real == DType::Float64);
}

/// Its rows and columns must then be the mask's.
bool loads_bits(const KernelPlan& plan, const Kernel& kernel) {
  return std::ranges::any_of(kernel.program.loads,
                             [&](const Access& load) { return plan.buffers[load.buffer].is_bits; });
}

struct Strip {
  int split = 0;
  int width = 1;
};

Strip choose_columns(const Context& context, const Kernel& kernel) {
  const int rank = length(kernel.shape);
  const auto fills_vectors = [&](int split) { return product(kernel.shape, split, rank) % kVectorWidth == 0; };
  int split = kernel.reductions.empty() ? rank - 1 : kernel.reduced.end;
  if (kernel.reductions.empty() && !kernel.has_core() && !loads_bits(context.plan, kernel)) {
    // Odd channels: more axes may still add up to whole vectors.
    int wider = split;
    while (wider > 0 && !fills_vectors(wider)) --wider;
    if (fills_vectors(wider) && product(kernel.shape, wider, rank) < int64_t{1} << 30) split = wider;
  }
  if (kernel.real != DType::Float32 || is_contraction(kernel)) return {split, 1};
  for (const Access& load : kernel.program.loads) {
    // Parts are fp32, and several lanes merge each element's.
    if (!context.plan.buffers[load.buffer].partial) continue;
    const bool is_split = context.layouts[load.buffer].merge == Route::kSplitSum;
    const bool fits = fills_vectors(split) && live_values(kernel, split, kSplitSumWidth, 1) <= 32;
    return {split, is_split && fits ? kSplitSumWidth : 1};
  }
  return {split,
          fills_vectors(split) && live_values(kernel, split, kVectorWidth, 1) <= kRoomForOneBlock ? kVectorWidth : 1};
}

/// Whether to sweep image by image, though no reduction asks for that.
bool keeps_image_values(const Context& context, const Kernel& kernel, int split) {
  constexpr int64_t kLargeImage = 1 << 14;
  if (kernel.has_core() || kernel.reduced.begin > 0 || split != length(kernel.shape) - 1) return false;
  return has_image_loads(kernel) && elements(kernel.shape) / kernel.shape[0] >= kLargeImage &&
         (kernel.reductions.empty() || kernel.shape[0] <= context.max_parts);
}

/// If a kernel only reduces all its elements' parts further in the same way, makes it reduce them as one plain vector.
/// Its one block then reads whole lines, where a thread for each element would walk through that element's parts.
bool flatten_parts(const Context& context, Kernel& kernel) {
  std::vector<Access>& loads = kernel.program.loads;
  if (!kernel.direct || !kernel.stores.empty() || loads.empty() || kernel.program.registers() != length(loads))
    return false;
  const int parts = context.layouts[loads[0].buffer].parts;
  const auto continues = [&](const Reduction& reduction) {
    constexpr std::array<std::pair<Op, Route>, 3> kAlike{
        {{Op::Sum, Route::kSum}, {Op::Max, Route::kMax}, {Op::Min, Route::kMin}}};
    const PartLayout& layout = context.layouts[loads[reduction.value].buffer];
    return layout.parts == parts && contains(kAlike, std::pair{reduction.op, layout.merge});
  };
  if (parts == 0 || !std::ranges::all_of(kernel.reductions, continues)) return false;
  kernel.shape = {elements(kernel.shape) * parts};
  kernel.reduced = {0, 1};
  for (Access& load : loads) load.strides = {1};
  return true;
}

/// Whether a kernel only reduces many short rows, as for the peak of each filter. A block for each would mostly wait.
bool has_short_rows(const KernelPlan& plan, const Kernel& kernel) {
  constexpr int64_t kShort = 1 << 12;
  if (!reduces_along_rows(kernel) || kernel.has_core() || kernel.direct || !kernel.stores.empty()) return false;
  const int64_t count = product(kernel.shape, 0, kernel.reduced.begin);
  return count % (2 * int64_t{kVectorWidth}) == 0 && elements(kernel.shape) <= kShort * count &&
         kernel.program.indices.empty() && !merges_parts(plan, kernel) && !loads_bits(plan, kernel);
}

/// Makes columns of those rows, so that a block takes several.
void turn_rows(Kernel& kernel) {
  const auto turn = [&](std::vector<int64_t>& values) {
    std::rotate(values.begin(), values.begin() + kernel.reduced.begin, values.end());
  };
  for (Access& load : kernel.program.loads) {
    turn(load.strides);
    for (Guard& guard : load.guards) turn(guard.coordinate.steps);
  }
  turn(kernel.shape);
  kernel.reduced = {0, kernel.reduced.end - kernel.reduced.begin};
}

/// One kernel of a step.
class Job {
 public:
  Job(Context& context, const Kernel& original)
      : kernel_(original), is_turned_(has_short_rows(context.plan, original)) {
    if (is_turned_) turn_rows(kernel_);
    if (const auto* gradient = std::get_if<WeightGradient>(&original.core)) {
      const int64_t slices = ceil_div(rows(gradient->dy.shape), pixels_per_slice(context, original));
      kernel_.shape = {slices, original.shape[0], elements(original.shape) / original.shape[0]};
      kernel_.reduced = {1, 2};
      kernel_.program.core_results = 1;
      kernel_.stores = {{0, gradient->result}};
      context.set_parts(gradient->result, slices, Route::kSplitSum);
    }
    const bool is_flat = flatten_parts(context, kernel_);
    const auto [split, width] = choose_columns(context, kernel_);
    by_image_ = keeps_image_values(context, kernel_, split);
    const Matrix matrix{kernel_.shape, split, by_image_ ? 1 : kernel_.reduced.begin};
    Routes routes = routes_of(context, kernel_, matrix, width);
    if (is_flat) std::ranges::fill(routes.loads, Route::kElement);
    for (const Access& load : kernel_.program.loads)
      sweep_.parts = std::max(sweep_.parts, is_flat ? 0 : context.layouts[load.buffer].parts);
    const int unroll = is_flat ? flat_unroll() : choose_unroll(matrix, width);
    cover(context, matrix, width, unroll);
    context.set_parts(kernel_, sweep_.row_blocks.value * (by_image_ ? kernel_.shape[0] : 1));

    core = core_code(context, original, width);
    ProgramCode program(context, kernel_, matrix, routes);
    definitions = fmt::format("{}{}constexpr StreamingTile kTile{{.columns = {}, .rows = {}, .by_image = {}}};\n",
                              core.definitions, program.definition("Program"), width, unroll, by_image_);
    program_ = std::move(program.fields);
    fits_twice = live_values(kernel_, split, width, unroll, matrix.sliced) <= kRoomForTwoBlocks &&
                 !has_large_core(context.plan, kernel_);
    const int values = std::max(is_contraction(kernel_) ? 2 * kPortableDepth * kPortablePitch : 0,
                                kernel_.reductions.empty() ? 0 : 3 * width * kStreamingThreads);
    shared_bytes_ = values * size_of(kernel_.real);
    if (!kernel_.reductions.empty() && core.type == "NoCore") core.name = "reduce";
    if (sweep_.parts > 0 || is_flat) core.name = "finish";
  }

  /// The job takes the launch's next blocks.
  Arguments append_to(LaunchShape& shape) {
    sweep_.end_block = shape.blocks = to_index(int64_t{shape.blocks} + sweep_.blocks);
    shape.shared_bytes = std::max(shape.shared_bytes, shared_bytes_);
    Arguments fields;
    fields.add("sweep", sweep_);
    fields.add(core.type, "core", core.fields);
    fields.add("Program", "program", program_);
    return fields;
  }

  CoreCode core;
  std::string definitions;
  bool fits_twice = true;

 private:
  /// Enough rows at once to cover the memory's latency.
  [[nodiscard]] int choose_unroll(const Matrix& matrix, int width) const {
    if (const auto patches = patches_of(kernel_)) return patches->rows_each;
    if (is_contraction(kernel_)) return kPortableRows;
    if (width == kSplitSumWidth && kernel_.reductions.empty())
      return sweep_.parts <= kSplitBatch / 4 ? 4 : sweep_.parts <= kSplitBatch / 2 ? 2 : 1;
    if (sweep_.parts > 0 || matrix.split == 0 || kernel_.has_core()) return 1;
    // A small tensor needs its rows to fill the chip.
    int unroll = elements(kernel_.shape) < 1 << 20 ? 1 : 4;
    while (unroll > 1 && live_values(kernel_, matrix.split, width, unroll, matrix.sliced) > kRoomForTwoBlocks)
      unroll /= 2;
    return unroll;
  }

  /// The one block waits out the memory's latency once for each chunk.
  [[nodiscard]] int flat_unroll() const {
    constexpr int kBytesInFlight = 144;  // Of a thread. Two chunks then hold 128 values from each multiprocessor.
    const int most = std::max(1, kBytesInFlight / (length(kernel_.program.loads) * size_of(kernel_.real)));
    return elements(kernel_.shape) > 4 * kStreamingThreads ? most : std::min(most, 4);
  }

  /// Enough that each loads its share of the parts in one go, and more while threads are few.
  [[nodiscard]] int64_t merging_lanes(const Matrix& matrix, int width) const {
    const auto spare = static_cast<uint64_t>(kStreamingThreads / elements(matrix.shape));
    if (kernel_.direct) return std::clamp<int64_t>(std::bit_floor(spare), 1, 32);
    const int64_t share = width == 1 ? 4 : elements(matrix.shape) <= 8192 ? 5 : kSplitBatch;
    return std::min<int64_t>(std::bit_ceil<uint64_t>(ceil_div(sweep_.parts, share)), 32);
  }

  /// A limit, if the kernel reads or writes a tensor down its columns. A tall, narrow warp shares sectors both ways.
  [[nodiscard]] std::optional<int> most_across(int split, int width) const {
    const auto runs_down = [&](const auto& access) {
      return split > 0 && !access.strides.empty() && access.strides[split - 1] == 1 && access.strides.back() > 1;
    };
    const bool loads = std::ranges::any_of(kernel_.program.loads, runs_down);
    const bool stores = std::ranges::any_of(kernel_.stores, runs_down);
    if (!loads && !stores) return {};
    return loads && stores ? 2 : std::max(2, 16 / width);
  }

  void cover(const Context& context, const Matrix& matrix, int width, int unroll) {
    const bool reduces = !kernel_.reductions.empty();
    const int64_t lanes = unroll > 1 ? 1 : merging_lanes(matrix, width);
    const int64_t threads = kStreamingThreads / lanes;
    // A tall block has fewer parts to merge later.
    const int limit = most_across(matrix.split, width).value_or(reduces ? 32 : kStreamingThreads);
    const int64_t widest = std::min<int64_t>(threads, is_contraction(kernel_) ? kPortableTile : limit);
    const int64_t vectors = matrix.columns() / width;
    const int64_t column_blocks = ceil_div(vectors, widest);
    const int64_t across = is_contraction(kernel_) ? kPortableTile : ceil_div(vectors, column_blocks);
    const int64_t slices = product(kernel_.shape, 0, matrix.sliced);
    const auto patch = patches_of(kernel_);
    const int64_t rows = patch ? patch->count : matrix.rows() / slices;
    const int64_t down = is_contraction(kernel_) ? threads / across : std::min(threads / across, rows);
    const int64_t chunks = ceil_div(rows, patch ? down : down * unroll);
    // A reducing block stays for many chunks. A core's blocks stay for a few, which shares out their set-up.
    const int64_t one_wave =
        std::max<int64_t>(1, int64_t{2} * context.hardware.multiprocessors / (slices * column_blocks));
    const bool pools = !is_contraction(kernel_) && kernel_.has_core();
    const int64_t row_blocks =
        std::min(chunks, kernel_.direct || is_turned_ ? 1
                         : reduces                    ? std::min(one_wave, context.max_parts / (by_image_ ? slices : 1))
                         : pools                      ? 12 * one_wave
                                                      : chunks);

    sweep_.blocks = to_index(slices * row_blocks * column_blocks);
    sweep_.column_blocks = make_divisor(column_blocks);
    sweep_.row_blocks = make_divisor(row_blocks);
    sweep_.threads_across = make_divisor(across);
    sweep_.threads_down = to_index(down);
    sweep_.rows = to_index(rows);
    sweep_.chunks = to_index(chunks);
    sweep_.lanes_log2 = std::countr_zero<uint64_t>(lanes);
    // A clamped thread repeats another's reads, perhaps from another block.
    const bool is_exact = across * column_blocks == vectors && across * down == threads && rows % (down * unroll) == 0;
    sweep_.discards = width == kSplitSumWidth && across % 8 == 0 && is_exact ? 1 : 0;
    sweep_.reversed = context.reversed ? 1 : 0;
  }

  Kernel kernel_;
  bool is_turned_;
  bool by_image_ = false;
  Sweep sweep_{};
  Arguments program_;
  int shared_bytes_ = 0;
};

Launch launch_streaming(Context& context, const Step& step, const Candidate& /*candidate*/) {
  // Jobs with the same code share it, and sorting by it gives like steps the same kernel.
  std::map<std::string, std::vector<Job>> by_code;
  Instance instance{.blocks_per_multiprocessor = 2};
  for (const Kernel& kernel : step.kernels) {
    Job job(context, kernel);
    instance.name = step.kernels.size() > 1 ? "batch" : job.core.name;
    instance.header = job.core.header;
    if (!job.fits_twice) instance.blocks_per_multiprocessor = 1;
    by_code[job.definitions].push_back(std::move(job));
  }

  LaunchShape shape{.blocks = 0, .threads = kStreamingThreads};
  Arguments arguments;
  std::vector<std::string> calls;
  for (auto& [code, jobs] : by_code) {
    const std::string space = fmt::format("job{}", calls.size());
    Arguments fields;
    for (Job& job : jobs) {
      fields = job.append_to(shape);
      arguments.add(space + "::Type", fmt::format("jobs{}[]", calls.size()), fields);
    }
    instance.definitions += fmt::format("namespace {} {{\n{}{}using Type = Job<Fields, kTile>;\n}}\n\n", space, code,
                                        fields.definition("Fields"));
    calls.push_back(fmt::format("run_jobs(args.jobs{})", calls.size()));
  }
  instance.body = fmt::format("{}", fmt::join(calls, " || "));
  return make_launch(shape, std::move(arguments), instance);
}

/// A reduction along the rows takes a block for each, and loads single elements. The rates are not fitted.
double rows_time(const KernelPlan& plan, const Step& step) {
  double time = 0;
  for (const Kernel& kernel : step.kernels) {
    if (!reduces_along_rows(kernel)) continue;
    const double blocks_per_row = has_short_rows(plan, kernel) ? 1.0 / 16 : 1;
    time += blocks_per_row * static_cast<double>(product(kernel.shape, 0, kernel.reduced.begin)) / 500 +
            static_cast<double>(elements(kernel.shape)) / 1e6;
  }
  return time;
}

/// Infinite for a 16-bit contraction, which misses the tensor cores here, and for one with groups.
double any_core_time(const KernelPlan& plan, const Step& step, const Launch&, const Hardware&) {
  if (std::holds_alternative<Resampling>(step.kernels[0].core)) return resampling_time(plan, step);
  const auto* convolution = std::get_if<Convolution>(&step.kernels[0].core);
  const auto* gradient = std::get_if<WeightGradient>(&step.kernels[0].core);
  if (convolution == nullptr && gradient == nullptr) return streaming_time(plan, step) + rows_time(plan, step);
  const Operand& x = convolution != nullptr ? convolution->products[0].x : gradient->x;
  const bool is_grouped = (convolution != nullptr ? convolution->products[0].groups : gradient->groups) > 1;
  return is_half(plan.dtype(x)) || is_grouped ? std::numeric_limits<double>::infinity() : contraction_time(plan, step);
}

}  // namespace

int live_values(const Kernel& kernel, int split, int width, int unroll, int sliced) {
  int count = 0;
  const auto add_loads = [&](const Program& program, int rows_at_once) {
    for (const Access& load : program.loads) {
      const bool by_row = std::any_of(load.strides.begin() + sliced, load.strides.begin() + split, std::identity{});
      count += by_row || !load.guards.empty() ? (rows_at_once + 1) / 2 + 1 : 1;
    }
  };
  add_loads(kernel.program, unroll);
  if (const auto* pooling = std::get_if<Pooling>(&kernel.core)) add_loads(pooling->prologue, 4);
  if (std::holds_alternative<Resampling>(kernel.core)) count += 4;  // Its taps in flight.
  for (const Reduction& reduction : kernel.reductions) count += part_fields(reduction);
  return (count + kernel.program.core_results) * width * size_of(kernel.real) / 4;
}

bool streams_channel_bytes(const Context& context, const Kernel& kernel) {
  const auto [split, width] = choose_columns(context, kernel);
  return width == kVectorWidth && split == length(kernel.shape) - 1;
}

void follow_stores(const KernelPlan& plan, Kernel& kernel) {
  const int rank = length(kernel.shape);
  if (kernel.has_core() || merges_parts(plan, kernel) || loads_bits(plan, kernel)) return;
  if (!kernel.reductions.empty() && kernel.reduced != AxisRange{0, rank - 1}) return;
  const auto finest = [](const Strides& strides) {
    return static_cast<int>(std::ranges::find(strides, 1) - strides.begin());
  };
  const auto strided = std::ranges::find_if(kernel.stores, [](const Store& store) { return !store.strides.empty(); });
  int axis = strided == kernel.stores.end() ? rank : finest(strided->strides);
  const std::vector<Access>& loads = kernel.program.loads;
  const bool is_copy = loads.size() == 1 && kernel.stores.size() == 1 && kernel.reductions.empty() &&
                       plan.buffers[kernel.stores[0].buffer].dtype != DType::Bool;
  if (axis >= rank - 1 && is_copy && loads[0].strides.back() > 1) axis = finest(loads[0].strides);
  if (axis >= rank - 2) return;

  const auto move = [&](std::vector<int64_t>& values) {
    std::rotate(values.begin() + axis, values.begin() + axis + 1, values.end() - 1);
  };
  for (Store& store : kernel.stores) {
    store.strides = destination(kernel, store).strides;
    move(store.strides);
  }
  for (Access& load : kernel.program.loads) {
    move(load.strides);
    for (Guard& guard : load.guards) move(guard.coordinate.steps);
  }
  for (int& index : kernel.program.indices)
    index = index == axis ? rank - 2 : index > axis && index < rank - 1 ? index - 1 : index;
  move(kernel.shape);
}

constexpr Skeleton kStreaming{.name = "streaming",
                              .accepts = [](const Context&, std::span<const Kernel>) { return true; },
                              .packs_masks = streams_channel_bytes,
                              .launch = launch_streaming,
                              .microseconds = any_core_time};

}  // namespace spotweld::cuda
