// The first kernel reduces along the rows or down the columns of a matrix. The others are of the same matrix, or have
// an element for each of its rows, and need only their own row of what the earlier ones write.

#include <cmath>
#include <map>
#include <utility>

#include "base/check.hpp"
#include "cuda/skeletons/streaming.hpp"
#include "cuda/skeletons/traffic.hpp"

namespace spotweld::cuda {
namespace {

constexpr int kMostVectors = 16;

struct RowPass {
  Walk walk = Walk::kOnce;
  Matrix matrix;
  int first_slot = 0;
  std::vector<int> slots;  ///< For each load; -1 if it is from memory.
};

class RowPasses {
 public:
  RowPasses(const Context& context, std::span<const Kernel> kernels) : context_(context), kernels_(kernels) {
    const Kernel& first = kernels[0];
    const int split = reduces_along_rows(first) ? first.reduced.begin : first.reduced.end;
    shape_ = {product(first.shape, 0, split), product(first.shape, split, length(first.shape))};
    is_legal_ = channels(shape_) > 1 && std::ranges::all_of(kernels, [&](const Kernel& kernel) { return add(kernel); });
  }

  [[nodiscard]] bool is_legal() const { return is_legal_ && !candidates().empty(); }

  [[nodiscard]] std::vector<Candidate> candidates() const {
    std::vector<Candidate> all;
    for (const int width : {kVectorWidth, kVectorWidth / 2, 1}) {
      if (channels(shape_) % width != 0 || (has_bits_ && width < kVectorWidth) || (width == 1 && !all.empty()))
        continue;
      for (int lanes = 1; lanes <= kStreamingThreads && lanes * width < 2 * channels(shape_); lanes *= 2) {
        const int64_t vectors = ceil_div(channels(shape_), int64_t{lanes} * width);
        if (vectors > kMostVectors) continue;
        RowTile tile{
            .lanes = lanes, .vectors = to_index(vectors), .width = width, .batch = 4, .slots = std::max(1, slots_)};
        while (tile.batch > 1 && registers(tile) > kRoomForTwoBlocks) --tile.batch;
        if (registers(tile) <= kRoomForOneBlock)
          all.push_back({fmt::format("rowwise_{}x{}", lanes, width), cycles(tile), tile});
      }
    }
    return all;
  }

  Launch launch(Context& context, const Candidate& candidate) const {
    const auto tile = std::any_cast<RowTile>(candidate.tile);
    Instance instance{
        .name = candidate.name, .header = "rowwise.cuh", .blocks_per_multiprocessor = resident_blocks(tile)};
    // A block that reduces down the columns stays for many rows.
    const int64_t wave = int64_t{instance.blocks_per_multiprocessor} * context.hardware.multiprocessors;
    const int64_t blocks =
        std::min(chunks(tile), column_values_ > 0 ? std::min(wave, context.max_parts) : chunks(tile));

    Arguments arguments;
    arguments.add("rows", to_index(rows(shape_)));
    arguments.add("reversed", context.reversed ? 1 : 0);
    instance.body = fmt::format(
        "run_rowwise<RowTile{{.lanes = {}, .vectors = {}, .width = {}, .batch = {}, .slots = {}}}>(args.rows, "
        "args.reversed",
        tile.lanes, tile.vectors, tile.width, tile.batch, tile.slots);
    for (int i = 0; i < length(passes_); ++i) {
      const auto& [walk, matrix, first_slot, slots] = passes_[i];
      if (walk == Walk::kDownColumns) context.set_parts(kernels_[i], blocks);
      Routes routes = routes_of(context, kernels_[i], matrix, walk == Walk::kOnce ? 1 : tile.width);
      std::string type = fmt::format("Pass<Program{}, Walk::k{}, {}", i,
                                     std::array{"Once", "AlongRow", "DownColumns"}[static_cast<int>(walk)], first_slot);
      for (int load = 0; load < length(slots); ++load) {
        if (slots[load] >= 0) routes.loads[load] = Route::kHanded;
        type += fmt::format(", {}", slots[load]);
      }
      const ProgramCode program(context, kernels_[i], matrix, routes);
      instance.definitions += program.definition(fmt::format("Program{}", i)) + "\n";
      arguments.add(type + ">", fmt::format("pass{}", i), program.fields);
      instance.body += fmt::format(", args.pass{}", i);
    }
    instance.body += ")";
    const int exchanged = column_values_ > 0 ? tile.width * kStreamingThreads : kStreamingThreads / 32;
    return make_launch({to_index(blocks), kStreamingThreads, 3 * 4 * exchanged}, std::move(arguments), instance);
  }

 private:
  bool add(const Kernel& kernel) {
    const KernelPlan& plan = context_.plan;
    const auto updates = [&](const Store& store) { return store.buffer < plan.inputs; };
    if (kernel.has_core() || kernel.direct || kernel.real != DType::Float32 ||
        std::ranges::any_of(kernel.stores, updates))
      return false;
    std::optional<RowPass> pass = walk_of(kernel);
    if (!pass) return false;
    for (const Access& load : kernel.program.loads) {
      const std::optional<int> slot = source_of(load, pass->matrix);
      if (!slot) return false;
      pass->slots.push_back(*slot);
    }
    const auto is_bits = [&](BufferId id) { return plan.buffers[id].is_bits; };
    if (std::ranges::any_of(touches({{kernel}}), is_bits)) {
      if (pass->matrix.split != length(kernel.shape) - 1) return false;
      has_bits_ = true;
    }

    pass->first_slot = slots_;
    for (const Store& store : kernel.stores) {
      const bool is_handed = pass->walk == Walk::kOnce;
      written_.emplace(store.buffer,
                       Written{flattened(destination(kernel, store), pass->matrix), is_handed ? slots_++ : -1});
    }
    for (const Reduction& reduction : kernel.reductions) {
      if (pass->walk == Walk::kDownColumns) {
        column_values_ += part_fields(reduction);
      } else {
        written_.emplace(reduction.buffer,
                         Written{Access{reduction.buffer, 0, dense_strides({rows(shape_), 1})}, slots_});
        slots_ += 2;
      }
    }
    passes_.push_back(*std::move(pass));
    return true;
  }

  [[nodiscard]] std::optional<RowPass> walk_of(const Kernel& kernel) const {
    const int rank = length(kernel.shape);
    if (kernel.reductions.empty() && elements(kernel.shape) == rows(shape_))
      return RowPass{Walk::kOnce, {kernel.shape, rank}};
    if (elements(kernel.shape) != elements(shape_)) return {};
    for (int split = rank - 1; split > 0; --split) {
      if (product(kernel.shape, 0, split) != rows(shape_)) continue;
      const Matrix matrix{kernel.shape, split};
      if (kernel.reductions.empty() || kernel.reduced == AxisRange{split, rank})
        return RowPass{Walk::kAlongRow, matrix};
      if (kernel.reduced == AxisRange{0, split}) return RowPass{Walk::kDownColumns, matrix};
    }
    return {};
  }

  /// The slot that a load finds its value in, or -1 for memory. Nothing if another thread would have to write it.
  [[nodiscard]] std::optional<int> source_of(const Access& load, const Matrix& matrix) const {
    const bool is_partial = context_.plan.buffers[load.buffer].partial;
    const auto [begin, end] = written_.equal_range(load.buffer);
    if (begin == end) return is_partial ? std::nullopt : std::optional(-1);
    std::optional<Access> own = flattened(load, matrix);
    if (!own || std::next(begin) != end) return {};
    const int is_variance = is_partial && std::exchange(own->offset, 0) != 0 ? 1 : 0;
    return own == begin->second.access ? std::optional(begin->second.slot + is_variance) : std::nullopt;
  }

  [[nodiscard]] int64_t chunks(const RowTile& tile) const {
    return ceil_div(rows(shape_), kStreamingThreads / tile.lanes);
  }
  [[nodiscard]] int resident_blocks(const RowTile& tile) const { return registers(tile) > kRoomForTwoBlocks ? 1 : 2; }

  [[nodiscard]] int registers(const RowTile& tile) const {
    int bytes = 0;  // That the hungriest pass loads for an element.
    for (int i = 0; i < length(passes_); ++i) {
      int own = 0;
      for (const Access& load : kernels_[i].program.loads)
        own += load.strides.back() == 0 && load.guards.empty() ? 0 : std::max(2, size_of(context_.plan.dtype(load)));
      bytes = std::max(bytes, own);
    }
    return tile.width * (column_values_ * tile.vectors + std::min(tile.batch, tile.vectors) * bytes / 4 + 1);
  }

  /// The instructions, the waits for memory, and the harm of runs below a sector or rows beyond the cache. These are
  /// not fitted.
  [[nodiscard]] double cycles(const RowTile& tile) const {
    const double warps = static_cast<double>(chunks(tile)) * kStreamingThreads / 32 / context_.hardware.multiprocessors;
    const auto is_wide = [](const RowPass& pass) { return pass.walk != Walk::kOnce; };
    const auto passes = static_cast<double>(std::ranges::count_if(passes_, is_wide));
    const double merging = 40 + 10 * std::log2(tile.lanes) + (tile.lanes > 32 ? 60 : 0);
    const double issue = warps / 4 * (merging + passes * tile.vectors * (12 + 6 * tile.width));
    const double waits = std::ceil(warps / (8 * resident_blocks(tile))) * passes * 400 *
                         static_cast<double>(ceil_div(tile.vectors, tile.batch));
    return (issue + waits) *
           (tile.lanes * tile.width < std::min<int64_t>(32, channels(shape_)) || tile.vectors > kMostVectors / 2 ? 2
                                                                                                                 : 1);
  }

  struct Written {
    std::optional<Access> access;  ///< By row and column.
    int slot = -1;
  };

  const Context& context_;
  std::span<const Kernel> kernels_;
  Shape shape_;
  std::vector<RowPass> passes_;
  std::multimap<BufferId, Written> written_;
  int slots_ = 0;
  int column_values_ = 0;  ///< That a thread keeps for each of its columns.
  bool has_bits_ = false;
  bool is_legal_ = false;
};

}  // namespace

constexpr Skeleton kRowwise{
    .name = "rowwise",
    .only_chained = true,
    .accepts = [](const Context& context,
                  std::span<const Kernel> kernels) { return RowPasses(context, kernels).is_legal(); },
    .candidates = [](const Context& context,
                     const Step& step) { return RowPasses(context, step.kernels).candidates(); },
    .launch = [](Context& context, const Step& step,
                 const Candidate& candidate) { return RowPasses(context, step.kernels).launch(context, candidate); },
    .microseconds = [](const KernelPlan& plan, const Step& step,
                       const auto&...) { return 1 + 1.2 * streaming_time(plan, step); }};

}  // namespace spotweld::cuda
