#pragma once

#include <spotweld/spotweld.hpp>

/// Small graphs that, between them, have every kind of op and attribute.
inline std::vector<spotweld::Graph> sample_graphs() {
  std::vector<spotweld::Graph> graphs(4);
  {
    spotweld::Graph& g = graphs[0];
    const auto x = g.input("x", {2, 8, 6, 5}, "float16");
    const auto w = g.input("w", {8, 4, 3, 3}, "float16", {36, 9, 3, 1});
    const spotweld::ConvOptions options{.stride = {2, 1}, .padding = {1, 0, 2, 1}, .dilation = 1, .groups = 2};
    const auto y = g.conv(x, w, options);
    g.output("y", g.select(g.index(y, 2) < g.scalar("top", "int32"), y, g.leaky_relu(y * 0.5)), "float8_e4m3fn");
    g.output("dx", g.dgrad(y, w, x.shape(), options));
    g.output("dw", g.wgrad(y, x, w.shape(), options));
  }
  {
    spotweld::Graph& g = graphs[1];
    const auto x = g.input("x", {1, 3, 6, 6}, "float32");
    const auto index = g.max_pool_index(x, 3, {.stride = 2, .padding = 1});
    const auto y = g.max_pool(x, 3, {.stride = 2, .padding = 1, .propagate_nan = false});
    g.output("dx", g.max_pool_backward(y, index, x.shape(), 3, {.stride = 2, .padding = 1}));
    g.output("mean", g.avg_pool_backward(g.avg_pool(x, {2, 3}), x.shape(), {2, 3}, {.count_padding = false}),
             "bfloat16", {108, 36, 6, 1});
  }
  {
    spotweld::Graph& g = graphs[2];
    const auto a = g.input("a", {2, 4, 6}, "float64");
    const auto y = g.gelu(g.matmul(a, g.transpose(g.reshape(a, {-1, 6}), {1, 0})));
    g.output("da", g.gradient(g.mean(y, {0, -1}), a, g.absmax(a, {0, 2})));
    g.output("least", g.min(y) + g.max(y, {1}) - g.sum(y, {2}));
  }
  {
    spotweld::Graph& g = graphs[3];
    const auto x = g.input("x", {4, 16}, "int8");
    const auto y = g.matmul(x, g.cast(g.input("w", {16, 2}, "float32"), "int8"));
    g.output("y", g.clamp_backward(y, y / 3, -1, 1e300));
    g.output("mask", ~(y == 0) & (y > 2.5));
  }
  return graphs;
}
