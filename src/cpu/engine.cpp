// Runs a kernel as independent tiles: the core, then the program, its stores and its reductions while the tile is in
// the cache.
#include "cpu/engine.hpp"

#include <algorithm>
#include <atomic>
#include <thread>
#include <utility>
#include <variant>
#include <vector>

#include "base/check.hpp"
#include "base/threads.hpp"
#include "cpu/cores.hpp"
#include "cpu/interpreter.hpp"
#include "cpu/reducer.hpp"

namespace spotweld::cpu {
namespace {

std::atomic<int> threads = static_cast<int>(std::max(1U, std::thread::hardware_concurrency()));

// The columns are what a reduction keeps after its axes, or else the channels.
Tiling tile_kernel(const Kernel& kernel) {
  const Shape& shape = kernel.shape;
  const AxisRange axes = kernel.reductions.empty() ? AxisRange{0, length(shape) - 1} : kernel.reduced;
  const int64_t width = product(shape, axes.end, length(shape));
  const auto cut = [&](int64_t rows, int64_t columns) {
    return Tiling{product(shape, 0, axes.begin), Parts(product(shape, axes.begin, axes.end), rows),
                  Parts(width, columns)};
  };
  if (!kernel.has_core()) {
    // Nothing bounds a side: whole rows stream best, and a narrow tile needs more of them.
    return cut(kTileSide * kTileSide / std::clamp<int64_t>(width, 1, 2 * kSpan), 4 * kSpan);
  }
  // Smaller tiles repack their operands more often, but a deep layer with few pixels would leave most cores idle.
  constexpr int64_t kFewTasks = 16;
  const Tiling whole = cut(kTileSide, kTileSide);
  return whole.count() >= kFewTasks ? whole : cut(kTileSide / 2, kTileSide / 2);
}

// Calls `f` for parts of a tile that are consecutive in the kernel's shape and fit the interpreter.
template <class F>
void each_span(const Tile& tile, int64_t width, F&& f) {
  const int64_t rows = tile.columns.size() == width ? std::max<int64_t>(kSpan / width, 1) : 1;
  const Parts columns(tile.columns, kSpan);
  for (int64_t row = tile.rows.begin; row < tile.rows.end; row += rows) {
    columns.each([&](Range part) { f(Tile{{row, std::min(row + rows, tile.rows.end)}, part}); });
  }
}

template <class T>
void run_kernel(const Kernel& kernel, const Buffers& buffers) {
  if (const auto* core = std::get_if<WeightGradient>(&kernel.core)) return run_weight_gradient<T>(*core, buffers);

  const Tiling tiling = tile_kernel(kernel);
  const int64_t width = tiling.columns.size();
  std::vector<Accessor> stores;
  for (const Store& store : kernel.stores) stores.emplace_back(destination(kernel, store), kernel.shape, buffers);
  std::vector<Reducer> reducers;
  for (const Reduction& reduction : kernel.reductions) reducers.emplace_back(reduction.op, tiling);

  parallel_for(tiling.count(), [&](int64_t task) {
    const Tile tile = tiling[task];
    auto& scratch = Scratch<T>::of_this_thread();
    std::visit(
        [&](const auto& core) {
          if constexpr (requires { compute(core, kernel.shape, buffers, tile, scratch); }) {
            compute(core, kernel.shape, buffers, tile, scratch);
          }
        },
        kernel.core);

    Interpreter<T> program(kernel.program, kernel.shape, buffers);
    int64_t done = 0;
    each_span(tile, width, [&](const Tile& span) {
      const int64_t first = span.rows.begin * width + span.columns.begin;
      for (Register i = 0; i < kernel.program.core_results; ++i) program.bind(i, &scratch.results[i][done]);
      program.run(first, span.size());
      for (int i = 0; i < length(stores); ++i) stores[i].store(first, span.size(), program[kernel.stores[i].value]);
      for (int i = 0; i < length(reducers); ++i) {
        const bool top = span.rows.begin == tile.rows.begin;
        reducers[i].add(tiling.band(task), top, span, program[kernel.reductions[i].value]);
      }
      done += span.size();
    });
  });
  for (int i = 0; i < length(reducers); ++i) reducers[i].finish(buffers[kernel.reductions[i].buffer]);
}

class CpuExecutable final : public Executable {
 public:
  explicit CpuExecutable(KernelPlan plan) : Executable(std::move(plan)) {}

  [[nodiscard]] std::unique_ptr<Executable> pruned(const Pruning& pruning) const override {
    return make_executable(prune(plan_, plan_, pruning));
  }

  [[nodiscard]] std::string step_name(int step) const override {
    constexpr std::array kNames{"stream", "fprop", "wgrad", "pool", "pool_grad", "resample", "all_gather"};
    static_assert(kNames.size() == std::variant_size_v<Core>);
    const Core& core = steps().at(step)->kernels[0].core;
    const auto* convolution = std::get_if<Convolution>(&core);
    return std::string("spotweld_") +
           (convolution && convolution->products[0].transposed ? "dgrad" : kNames[core.index()]);
  }

 private:
  void execute(int segment, const Memory& memory, void* /*stream*/) const override {
    const Buffers buffers{plan_, memory};
    for (const Step& step : plan_.segments[segment].steps) {
      if (const AllGather* collective = all_gather_of(step)) {
        memory.all_gather(*collective);
        continue;
      }
      for (const Kernel& kernel : step.kernels) {
        kernel.real == DType::Float64 ? run_kernel<double>(kernel, buffers) : run_kernel<float>(kernel, buffers);
      }
    }
  }
};

}  // namespace

void set_threads(int count) {
  check(count >= 1, "set_threads: expected at least 1 thread, got {}", count);
  threads = count;
}

void parallel_for(int64_t count, const std::function<void(int64_t)>& task) { run_tasks(threads, count, task); }

std::unique_ptr<Executable> make_executable(KernelPlan plan) {
  allocate(plan);
  return std::make_unique<CpuExecutable>(std::move(plan));
}

}  // namespace spotweld::cpu
