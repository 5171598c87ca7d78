// A batched matrix product, a bias and a GELU. The GELU's input is a second output, for the backward pass.
#include "demo.hpp"

int main() {
  spotweld::Graph g;
  const auto a = g.input("a", {1, 64, 32}, "float32");
  const auto w = g.input("w", {1, 32, 64}, "float32");
  const auto b = g.input("b", {64}, "float32");
  const auto sum = g.matmul(a, w) + b;
  g.output("z", sum);
  g.output("y", g.gelu(sum));

  auto z = filled(sum);
  auto y = filled(sum);
  run(g.compile("cpu"), {{"a", filled(a, 0.25F).data()},
                         {"w", filled(w, 0.25F).data()},
                         {"b", filled(b, -1.F).data()},
                         {"z", z.data()},
                         {"y", y.data()}});
  return expect("z", z[0], 1) && expect("y", y[0], 0.5 + 0.5 * std::erf(std::sqrt(0.5))) ? 0 : 1;
}
