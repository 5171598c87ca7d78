#include <numeric>

#include "planner/rewrites/patterns.hpp"
#include "planner/rewrites/rewrites.hpp"

namespace spotweld::rewrites {
namespace {

Shape joined(std::initializer_list<Shape> parts) {
  Shape all;
  for (const Shape& part : parts) all.insert(all.end(), part.begin(), part.end());
  return all;
}

/// A block of stride x stride pixels becomes one pixel, and the filter's columns join its channels. So a 7x7 filter
/// of stride 2 on 3 channels becomes a 4x1 filter of stride 1 on 64.
class Packing {
 public:
  Packing(const Window& window, int64_t channels, const Shape& output, int64_t multiple, bool is_large)
      : rank_(length(window)) {
    for (const WindowAxis& w : window) {
      block_.push_back(w.stride);
      taps_.push_back(ceil_div(w.size, w.stride));
      before_.push_back(w.before);
    }
    depth_ = round_up(channels, multiple / std::gcd(multiple, elements(block_)));
    // Loading so many lines of so few channels would take longer than writing the result. Without padding, the row of
    // taps is copied for each pixel, but an engine can then take several pixels at once.
    const bool is_narrow = 16 * elements(taps_) / taps_.back() >= output.back() && output[rank_] % 8 == 0;
    if (elements(block_) == 1 && channels * taps_.back() <= 2 * multiple && is_narrow && is_large) depth_ = channels;
  }

  [[nodiscard]] Window window() const {
    Window window(rank_);
    for (int axis = 0; axis < rank_ - 1; ++axis) window[axis].size = taps_[axis];
    return window;
  }
  [[nodiscard]] Shape filter_shape(int64_t filters) const {
    return joined({{filters}, with_channels(taps_, 1), {taps_.back() * block_channels()}});
  }

  /// The input, for an output of this shape. Its pixels overlap in memory, so the filter's columns cost no copies.
  [[nodiscard]] Tensor image(Tensor x, const Shape& output) const {
    Shape counts = taps_;
    for (int axis = 0; axis < rank_; ++axis) counts[axis] += output[axis + 1] - 1;
    const Shape lines = with_channels(joined({{output[0]}, counts}), counts.back() * block_channels());
    IndexMap overlapping = identity_map(rank_ + 2);
    overlapping.back().steps[rank_] = block_channels();
    overlapping.erase(overlapping.begin() + rank_);
    const Shape shape = joined({with_channels(lines, output[rank_]), {taps_.back() * block_channels()}});
    return gather(reshape(blocks(x, counts, before_), lines), shape, overlapping);
  }

  [[nodiscard]] Tensor filter(Tensor w) const {
    return reshape(blocks(w, taps_, Shape(rank_)), filter_shape(w->shape[0]));
  }

  [[nodiscard]] Tensor unpack_filter(Tensor packed, const Shape& shape) const {
    Axes interleaved{0};
    Shape padded = with_channels(shape, depth_);
    for (int axis = 1; axis <= rank_; ++axis) {
      interleaved.insert(interleaved.end(), {axis, axis + rank_});
      padded[axis] = taps_[axis - 1] * block_[axis - 1];
    }
    interleaved.push_back(2 * rank_ + 1);
    const Tensor split = reshape(packed, joined({{shape[0]}, taps_, block_, {depth_}}));
    return gather(reshape(transpose(split, interleaved), padded), shape, identity_map(rank_ + 2));
  }

 private:
  [[nodiscard]] int64_t block_channels() const { return elements(block_) * depth_; }

  /// So many blocks along each axis, and then the axes within a block.
  [[nodiscard]] Tensor blocks(Tensor x, const Shape& counts, const Shape& before) const {
    IndexMap map = identity_map(2 * rank_ + 2);
    for (int axis = 1; axis <= rank_; ++axis) {
      map[axis + rank_].steps[axis] = block_[axis - 1];
      map[axis + rank_].offset = -before[axis - 1];
    }
    map.erase(map.begin() + 1, map.begin() + 1 + rank_);
    const Shape shape = joined({{x->shape[0]}, counts, block_, {depth_}});
    return view_before_cast(x, [&](Tensor source) { return gather(source, shape, map); });
  }

  int rank_;
  Shape block_;
  Shape taps_;
  Shape before_;
  int64_t depth_;  ///< A pixel's channels, padded.
};

}  // namespace

Graph space_to_depth(const Graph& source, Scope scope) {
  return Rewriter::apply(source, [&](Rewriter& graph, const Node& node) -> Tensor {
    constexpr int64_t kFewChannels = 16;
    const auto term = only_term(graph, node);
    if (node.op == Op::Wgrad ? !is_plain(graph, node) : !term || term->transposed) return {};
    const Window& window = node.term().window;
    const bool tf32 = node.term().tf32;
    const Tensor x = graph(node.args[0]);
    // The pixels between or within windows would be packed too, and multiplied by zeros.
    const auto skips_pixels = [](const WindowAxis& w) { return w.dilation > 1 || w.stride > w.size; };
    if (taps(window) == 1 || std::ranges::any_of(window, skips_pixels)) return {};
    if (channels(x->shape) >= kFewChannels || !scope.covers(x->dtype, tf32)) return {};

    constexpr int64_t kManyPixels = 1 << 17;
    const Shape& output = term ? node.shape : graph[node.args[1]].shape;
    const Packing packing(window, channels(x->shape), output, scope.target.channel_multiple(x->dtype),
                          scope.forced || rows(output) >= kManyPixels);
    if (term) return conv(packing.image(x, node.shape), packing.filter(graph(node.args[1])), packing.window(), 1, tf32);
    const Tensor dy = graph(node.args[1]);
    const Tensor packed =
        wgrad(packing.image(x, dy->shape), dy, packing.window(), packing.filter_shape(node.shape[0]), 1, tf32);
    return packing.unpack_filter(packed, node.shape);
  });
}

}  // namespace spotweld::rewrites
