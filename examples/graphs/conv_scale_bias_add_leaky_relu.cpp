// A convolution, a scale and a bias per channel, a residual add and a leaky ReLU.
#include "demo.hpp"

int main() {
  spotweld::Graph g;
  const auto x = g.input("x", {4, 24, 31, 31}, "float32");
  const auto w = g.input("w", {32, 24, 3, 3}, "float32");
  const auto s = g.input("s", {1, 32, 1, 1}, "float32");
  const auto b = g.input("b", {1, 32, 1, 1}, "float32");
  const auto z = g.input("z", {4, 32, 31, 31}, "float32");
  g.output("y", g.leaky_relu(g.conv(x, w, {.padding = 1}) * s + b + z, 0.01));

  auto y = filled(z);
  run(g.compile("cpu"), {{"x", filled(x, 1.F).data()},
                         {"w", filled(w, 1.F).data()},
                         {"s", filled(s, -0.5F).data()},
                         {"b", filled(b, 2.F).data()},
                         {"z", filled(z, 3.F).data()},
                         {"y", y.data()}});
  return expect("a corner of y", y[0], (4 * 24 * -0.5 + 2 + 3) * 0.01) ? 0 : 1;
}
