// A convolution whose epilogue applies only to the rows that each call names.
#include "demo.hpp"

int main() {
  spotweld::Graph g;
  const auto x = g.input("x", {1, 64, 168, 200}, "float32");
  const auto w = g.input("w", {64, 64, 3, 3}, "float32");
  const auto s = g.input("s", {1, 64, 1, 1}, "float32");
  const auto b = g.input("b", {1, 64, 1, 1}, "float32");
  const auto conv = g.conv(x, w, {.padding = 1});
  const auto i = g.index(conv, 2);
  const auto outside = (i < g.scalar("top", "int32")) | (i > g.scalar("bottom", "int32"));
  g.output("y", g.select(outside, conv, g.relu(conv * s + b)));

  auto y = filled(conv);
  run(g.compile("cpu"), {{"x", filled(x, 1.F).data()},
                         {"w", filled(w, 1.F).data()},
                         {"s", filled(s, 0.5F).data()},
                         {"b", filled(b, 1.F).data()},
                         {"top", 4},
                         {"bottom", 160},
                         {"y", y.data()}});
  const std::size_t row = y.size() / 168;
  return expect("row 3", y[3 * row], 6 * 64) && expect("row 4", y[4 * row], 6 * 64 * 0.5 + 1) ? 0 : 1;
}
