#include <numeric>

#include "planner/rewrites/patterns.hpp"
#include "planner/rewrites/rewrites.hpp"

namespace spotweld::rewrites {
namespace {

/// A block of stride x stride pixels becomes one pixel, and the filter's columns join its channels. So a 7x7 filter
/// of stride 2 on 3 channels becomes a 4x1 filter of stride 1 on 64.
class Packing {
 public:
  Packing(const Window& window, int64_t channels, int64_t multiple)
      : window_(window),
        block_{window[0].stride, window[1].stride},
        taps_{ceil_div(window[0].size, block_[0]), ceil_div(window[1].size, block_[1])},
        depth_(round_up(channels, multiple / std::gcd(multiple, block_[0] * block_[1]))) {}

  [[nodiscard]] Window window() const { return {WindowAxis{.size = taps_[0]}, WindowAxis{}}; }
  [[nodiscard]] Shape filter_shape(int64_t filters) const {
    return {filters, taps_[0], 1, taps_[1] * block_channels()};
  }

  /// The input, for an output of N,P,Q pixels. Its pixels overlap in memory, so the filter's columns cost no copies.
  [[nodiscard]] Tensor image(Tensor x, const Shape& output) const {
    const int64_t height = output[1] + taps_[0] - 1;
    const int64_t width = output[2] + taps_[1] - 1;
    const Tensor packed = blocks(x, height, width, {window_[0].before, window_[1].before});
    const IndexMap overlapping{{{1, 0, 0, 0}}, {{0, 1, 0, 0}}, {{0, 0, block_channels(), 1}}};
    return gather(reshape(packed, {output[0], height, width * block_channels()}),
                  {output[0], height, output[2], taps_[1] * block_channels()}, overlapping);
  }

  [[nodiscard]] Tensor filter(Tensor w) const {
    return reshape(blocks(w, taps_[0], taps_[1], {0, 0}), filter_shape(w->shape[0]));
  }

  [[nodiscard]] Tensor unpack_filter(Tensor packed, const Shape& shape) const {
    const Tensor split = reshape(packed, {shape[0], taps_[0], taps_[1], block_[0], block_[1], depth_});
    const Shape padded{shape[0], taps_[0] * block_[0], taps_[1] * block_[1], depth_};
    return gather(reshape(transpose(split, {0, 1, 3, 2, 4, 5}), padded), shape, identity_map(4));
  }

 private:
  [[nodiscard]] int64_t block_channels() const { return block_[0] * block_[1] * depth_; }

  [[nodiscard]] Tensor blocks(Tensor x, int64_t height, int64_t width, std::array<int64_t, 2> before) const {
    const IndexMap map{{{1, 0, 0, 0, 0, 0}},
                       {{0, block_[0], 0, 1, 0, 0}, -before[0]},
                       {{0, 0, block_[1], 0, 1, 0}, -before[1]},
                       {{0, 0, 0, 0, 0, 1}}};
    const Shape shape{x->shape[0], height, width, block_[0], block_[1], depth_};
    return view_before_cast(x, [&](Tensor source) { return gather(source, shape, map); });
  }

  Window window_;
  std::array<int64_t, 2> block_;
  std::array<int64_t, 2> taps_;
  int64_t depth_;  ///< A pixel's channels, padded.
};

}  // namespace

Graph space_to_depth(const Graph& source, Scope scope) {
  return Rewriter::apply(source, [&](Rewriter& graph, const Node& node) -> Tensor {
    constexpr int64_t kFewChannels = 16;
    const auto term = only_term(graph, node);
    if (node.op == Op::Wgrad ? !is_plain(graph, node) : !term || term->transposed) return {};
    const Window window = term ? term->window : node.as<Term>().window;
    const Tensor x = graph(node.args[0]);
    // The pixels between or within windows would be packed too, and multiplied by zeros.
    const auto skips_pixels = [](const WindowAxis& w) { return w.dilation > 1 || w.stride > w.size; };
    if (taps(window) == 1 || std::ranges::any_of(window, skips_pixels)) return {};
    if (channels(x->shape) >= kFewChannels || !scope.covers(x->dtype)) return {};

    const Packing packing(window, channels(x->shape), scope.target.channel_multiple(x->dtype));
    if (term) return conv(packing.image(x, node.shape), packing.filter(graph(node.args[1])), packing.window());
    const Tensor dy = graph(node.args[1]);
    const Tensor packed = wgrad(packing.image(x, dy->shape), dy, packing.window(), packing.filter_shape(node.shape[0]));
    return packing.unpack_filter(packed, node.shape);
  });
}

}  // namespace spotweld::rewrites
