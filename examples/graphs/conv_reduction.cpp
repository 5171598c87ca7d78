// The sum of a convolution for each channel. The convolution itself is never stored.
#include "demo.hpp"

int main() {
  spotweld::Graph g;
  const auto x = g.input("x", {32, 32, 7, 7}, "float32");
  const auto w = g.input("w", {256, 32, 1, 1}, "float32");
  const auto sum = g.sum(g.conv(x, w), {0, 2, 3});
  g.output("sum", sum);

  auto sums = filled(sum);
  run(g.compile("cpu"), {{"x", filled(x, 1.F).data()}, {"w", filled(w, 0.5F).data()}, {"sum", sums.data()}});
  return expect("the last sum", sums.back(), 32 * 7 * 7 * 32 * 0.5) ? 0 : 1;
}
