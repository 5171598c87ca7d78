#include "graph/rewriter.hpp"
#include "planner/rewrites/rewrites.hpp"

namespace spotweld::rewrites {
namespace {

/// With more channels than this, a result for each would cost more than it saves.
constexpr int64_t kMaxChannels = 1 << 16;

/// The ranges to reduce, in order. Axes of size 1 may be reduced or not, and so close the gaps.
std::vector<AxisRange> find_ranges(const Shape& shape, const Axes& axes) {
  const int rank = length(shape);
  std::vector<AxisRange> ranges;
  for (int begin = 0, end = 0; begin < rank; begin = ++end) {
    while (end < rank && (shape[end] == 1 || contains(axes, end))) ++end;
    if (product(shape, begin, end) > 1) ranges.push_back({begin, end});
  }
  if (ranges.empty()) return {rank > 1 && rows(shape) == 1 ? AxisRange{0, rank - 1} : AxisRange{axes[0], axes[0] + 1}};

  // An epilogue reduces by channel, and so does a streaming kernel at its fastest. The channels then come last.
  if (rank > 1 && ranges[0] == AxisRange{0, rank} && channels(shape) <= kMaxChannels) {
    if (channels(shape) == 1) return {{0, rank - 1}};
    return {{0, rank - 1}, {rank - 1, rank}};
  }
  std::ranges::stable_sort(ranges, std::greater{},
                           [&](AxisRange range) { return product(shape, range.begin, range.end); });
  return ranges;
}

}  // namespace

Graph split_reductions(const Graph& source) {
  return Rewriter::apply(source, [](Rewriter& graph, const Node& node) -> Tensor {
    if (!is_reduction(node.op) || node.op == Op::Moments) return {};
    Tensor x = graph(node.args[0]);
    const std::vector<AxisRange> ranges = find_ranges(x->shape, node.as<Axes>());
    for (const AxisRange& range : ranges) {
      Shape kept = x->shape;
      std::fill(kept.begin() + range.begin, kept.begin() + range.end, 1);
      x = x.graph->add(node.op, {x}, range == ranges.back() ? node.shape : kept, node.dtype, range.axes());
    }
    return x;
  });
}

}  // namespace spotweld::rewrites
