// The kernels are a reduction over the rows, the one that finishes it, one that applies the results to the same rows,
// and then any single elements.

#include <bit>

#include "base/check.hpp"
#include "cuda/skeletons/streaming.hpp"
#include "plan/summary.hpp"

namespace spotweld::cuda {
namespace {

/// A cooperative launch waits until all of its blocks fit, so it leaves room for another stream's small kernels.
constexpr int kSpareMultiprocessors = 4;

/// How the blocks share the columns and the rows.
struct Strips {
  int across = 0;  ///< Threads.
  int64_t column_blocks = 0;
  int64_t row_blocks = 0;
  int64_t chunk_rows = 0;

  [[nodiscard]] int columns() const { return across * kVectorWidth; }
};

class Passes {
 public:
  Passes(const Context& context, std::span<const Kernel> kernels)
      : context_(context), reduce_(kernels[0]), finish_(kernels[1]), apply_(kernels[2]), singles_(kernels.subspan(3)) {}

  [[nodiscard]] bool is_legal() const {
    if (reduce_.reductions.empty() || reduce_.reduced != AxisRange{0, split()} || reduce_.direct) return false;
    if (apply_.shape != reduce_.shape || !apply_.reductions.empty() || !is_pass(reduce_) || !is_pass(apply_))
      return false;
    const auto is_handed_whole = [&](const Access& load) {
      Strides by_channel(apply_.shape.size());
      by_channel.back() = 1;
      if (const int store = store_of(finish_, load.buffer); store >= 0)
        return load == Access{.buffer = load.buffer, .strides = by_channel} &&
               !follows_update(finish_.stores[store].value);
      return !contains(writes(reduce_), load.buffer) || (store_of(reduce_, load.buffer) >= 0 && is_whole(load));
    };
    const auto is_handed = [&](const Access& load) { return store_of(finish_, load.buffer) >= 0; };
    return is_finisher() && std::ranges::all_of(apply_.program.loads, is_handed_whole) &&
           std::ranges::any_of(apply_.program.loads, is_handed) && kept_bytes() > 0 && unroll() > 0 &&
           !candidates().empty();
  }

  [[nodiscard]] std::vector<Candidate> candidates() const {
    const int64_t vectors = channels(reduce_.shape) / kVectorWidth;
    const auto widest = static_cast<int>(std::min<uint64_t>(std::bit_ceil<uint64_t>(vectors), 32));
    std::vector<Candidate> all;
    for (int across = std::min(widest, 4); across <= widest; across *= 2) {
      Strips strips{.across = across,
                    .column_blocks = ceil_div(vectors, across),
                    .chunk_rows = int64_t{kCooperativeThreads} / across * unroll()};
      const int64_t chunks = ceil_div(rows(reduce_.shape), strips.chunk_rows);
      const int blocks = context_.hardware.multiprocessors - kSpareMultiprocessors;
      strips.row_blocks = std::min({chunks, blocks / strips.column_blocks, context_.max_parts});
      if (strips.row_blocks <= 0) continue;
      // DRAM prefers long runs, but every block merges all the parts of its columns.
      const double turn =
          3.0 * kept_bytes() * kVectorWidth * kCooperativeThreads * unroll() / context_.hardware.bytes_per_cycle;
      const double cycles = static_cast<double>(chunks) / static_cast<double>(strips.row_blocks) * turn *
                                (strips.column_blocks == 1 ? 1 : 1 + 2.0 / across / across) +
                            0.3 * static_cast<double>(strips.row_blocks * strips.columns());
      all.push_back({fmt::format("cooperative_{}", strips.columns()), cycles, strips});
    }
    return all;
  }

  Launch launch(Context& context, const Candidate& candidate) const {
    const auto strips = std::any_cast<Strips>(candidate.tile);
    context.set_parts(reduce_, strips.row_blocks);
    constexpr int kWarps = kCooperativeThreads / 32;
    const int fixed_bytes = 4 * (length(finish_.stores) * strips.columns() + kWarps * 3 * (strips.columns() + 4));
    const int turn_bytes = kept_bytes() * kVectorWidth * kCooperativeThreads * unroll();
    const int64_t turn_rows = strips.row_blocks * strips.chunk_rows;
    const int64_t all_rows = rows(reduce_.shape);
    const int kept_turns = to_index(
        std::min<int64_t>(ceil_div(all_rows, turn_rows), (context.hardware.shared_bytes - fixed_bytes) / turn_bytes));

    // A block takes every `row_blocks`-th chunk of rows, in *turns*, and the first turns stay in shared memory. What is
    // left over is shared out evenly in one more, so that no block keeps the others waiting at the barrier.
    Arguments tiling;
    tiling.add("column_blocks", make_divisor(strips.column_blocks));
    tiling.add("row_blocks", to_index(strips.row_blocks));
    tiling.add("whole_turns", to_index(all_rows / turn_rows));
    tiling.add("last_rows", to_index(ceil_div(all_rows % turn_rows, strips.row_blocks)));
    tiling.add("kept_turns", kept_turns);
    tiling.add("reversed", context.reversed ? 1 : 0);
    Arguments arguments;
    arguments.add("halves", Halves::kBoth);
    arguments.add("tiling", tiling);
    context.reversed = !context.reversed;  // The second pass walks back.
    const auto lanes = static_cast<unsigned>(std::min(kCooperativeThreads / strips.columns(), kWarps));
    arguments.add("merging", Sweep{.parts = to_index(strips.row_blocks), .lanes_log2 = std::countr_zero(lanes)});

    Instance instance{.name = candidate.name, .header = "cooperative.cuh"};
    const auto add_program = [&](std::string_view type, std::string_view name, const Kernel& kernel,
                                 const Routes& routes) {
      const ProgramCode program(context, kernel, matrix_of(kernel), routes);
      instance.definitions += program.definition(type) + "\n";
      arguments.add(type, name, program.fields);
    };
    Routes apply_routes = routes(apply_, kVectorWidth);
    std::vector<int> links(apply_routes.loads.size(), -1);
    for (int i = 0; i < length(apply_.program.loads); ++i) {
      const int handed = store_of(finish_, apply_.program.loads[i].buffer);
      if (handed >= 0) apply_routes.loads[i] = Route::kHanded;
      links[i] = handed >= 0 ? handed : kept_source(apply_.program.loads[i]);
    }
    add_program("Reduce", "reduce", reduce_, routes(reduce_, kVectorWidth));
    add_program("Finish", "finish", finish_, routes(finish_, 1));
    add_program("Apply", "apply", apply_, apply_routes);
    std::vector<std::string> singles;
    for (int i = 0; i < length(singles_); ++i) {
      add_program(fmt::format("Single{}", i), fmt::format("single{}", i), singles_[i], routes(singles_[i], 1));
      singles.push_back(fmt::format("args.single{}", i));
    }
    instance.type = fmt::format("Cooperative<Arguments, CooperativeTile{{.threads_across = {}, .rows = {}}}, {}>",
                                strips.across, unroll(), fmt::join(links, ", "));
    instance.body = fmt::format("Kernel(args).run({})", fmt::join(singles, ", "));
    const int blocks = to_index(strips.column_blocks * strips.row_blocks);
    Launch launch = make_launch({blocks, kCooperativeThreads, fixed_bytes, true}, std::move(arguments), instance);
    launch.shape.shared_bytes += kept_turns * turn_bytes;  // They follow `Shared`.
    return launch;
  }

 private:
  [[nodiscard]] int split() const { return length(reduce_.shape) - 1; }
  [[nodiscard]] Routes routes(const Kernel& kernel, int width) const {
    return routes_of(context_, kernel, matrix_of(kernel), width);
  }
  [[nodiscard]] bool is_whole(const Access& load) const { return is_dense(load, apply_.shape) && load.offset == 0; }

  /// Whether all that a kernel moves row by row moves in whole vectors.
  [[nodiscard]] bool is_pass(const Kernel& kernel) const {
    if (kernel.has_core() || merges_parts(context_.plan, kernel) || !streams_channel_bytes(context_, kernel))
      return false;
    const auto [loads, stores] = routes(kernel, kVectorWidth);
    return !contains(loads, Route::kElement) && !contains(stores, Route::kElement);
  }

  [[nodiscard]] bool is_finisher() const {
    const auto is_ready = [&](const Access& load) {
      return contains(writes(reduce_), load.buffer) == context_.plan.buffers[load.buffer].partial;
    };
    return !finish_.has_core() && finish_.real == DType::Float32 && finish_.reductions.empty() &&
           rows(finish_.shape) == 1 && channels(finish_.shape) == channels(reduce_.shape) &&
           merges_parts(context_.plan, finish_) && std::ranges::all_of(finish_.program.loads, is_ready) &&
           std::ranges::all_of(finish_.stores, [](const Store& store) { return store.strides.empty(); });
  }

  /// Whether a value of the finisher depends on what that overwrites. Launched in halves, a block might come too late.
  [[nodiscard]] bool follows_update(Register value) const {
    const Program& program = finish_.program;
    const std::vector<bool> needed = program.needed_for({value});
    for (int i = 0; i < length(program.loads); ++i) {
      if (needed[program.first_load() + i] && store_of(finish_, program.loads[i].buffer) >= 0) return true;
    }
    return false;
  }

  /// Where the first pass has the values of one of the second's loads: among its loads, then its stores. Or -1.
  [[nodiscard]] int kept_source(const Access& load) const {
    const DType dtype = context_.plan.dtype(load);
    if (!is_whole(load) || rows(apply_.shape) == 1 || (!is_half(dtype) && dtype != DType::Float32)) return -1;
    const std::vector<Access> loads = sources(reduce_);
    if (const auto same = std::ranges::find(loads, load); same != loads.end()) return to_index(same - loads.begin());
    const int store = store_of(reduce_, load.buffer);
    return store < 0 ? -1 : length(loads) + store;
  }

  /// Of one element.
  [[nodiscard]] int kept_bytes() const {
    int bytes = 0;
    for (const Access& load : apply_.program.loads) {
      if (kept_source(load) >= 0) bytes += size_of(context_.plan.dtype(load));
    }
    return bytes;
  }

  /// The rows that a thread has in flight; 0 if not even one leaves it enough registers.
  [[nodiscard]] int unroll() const {
    // A thread has as many registers as with two streaming blocks.
    const auto fits = [&](int rows) {
      return std::max(live_values(reduce_, split(), kVectorWidth, rows),
                      live_values(apply_, split(), kVectorWidth, rows)) <= kRoomForTwoBlocks + kVectorWidth;
    };
    int rows = 4;
    while (rows > 0 && !fits(rows)) rows /= 2;
    return rows;
  }

  const Context& context_;
  const Kernel& reduce_;
  const Kernel& finish_;
  const Kernel& apply_;
  std::span<const Kernel> singles_;
};

}  // namespace

constexpr Skeleton kCooperative{
    .name = "cooperative",
    .only_chained = true,
    .accepts = [](const Context& context,
                  std::span<const Kernel> kernels) { return Passes(context, kernels).is_legal(); },
    .candidates = [](const Context& context, const Step& step) { return Passes(context, step.kernels).candidates(); },
    .launch = [](Context& context, const Step& step,
                 const Candidate& candidate) { return Passes(context, step.kernels).launch(context, candidate); },
    .microseconds = [](const KernelPlan& plan, const Step& step,
                       const auto&...) { return 4.8 + static_cast<double>(summarize(plan, step).bytes) / 3e6; }};

}  // namespace spotweld::cuda
