// An int8 convolution with int32 sums. The output rounds to nearest even and saturates.
#include "demo.hpp"

int main() {
  spotweld::Graph g;
  const auto x = g.input("x", {16, 128, 16, 16}, "int8");
  const auto w = g.input("w", {256, 128, 1, 1}, "int8");
  const auto s = g.input("s", {1, 256, 1, 1}, "float32");
  const auto b = g.input("b", {1, 256, 1, 1}, "float32");
  const auto result = g.relu(g.conv(x, w) * s + b);
  g.output("y", result, "int8");

  auto y = filled<std::int8_t>(result);
  auto scales = filled(s, 1.F / 64);
  scales[1] = 1;
  run(g.compile("cpu"), {{"x", filled<std::int8_t>(x, 2).data()},
                         {"w", filled<std::int8_t>(w, 3).data()},
                         {"s", scales.data()},
                         {"b", filled(b, 0.5F).data()},
                         {"y", y.data()}});
  return expect("12.5 as int8", y[0], 12) && expect("768.5 as int8", y[1], 127) ? 0 : 1;
}
