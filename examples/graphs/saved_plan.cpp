// A plan saved as JSON, then loaded and run by a new process, which compiles nothing.
#include <unistd.h>

#include "demo.hpp"

int main(int argc, char** argv) {
  if (argc == 1) {
    spotweld::Graph g;
    const auto x = g.input("x", {1, 16, 512, 512}, "float32");
    const auto w = g.input("w", {64, 16, 3, 3}, "float32");
    const auto s = g.input("s", {1, 64, 1, 1}, "float32");
    const auto b = g.input("b", {1, 64, 1, 1}, "float32");
    g.output("y", g.relu((g.conv(x, w, {.padding = 1}) + b) * s));
    g.compile("cpu").save("plan.json");
    return execl(argv[0], argv[0], "plan.json", nullptr);
  }

  // The plan says what it takes.
  const spotweld::Plan plan = spotweld::load(argv[1]);
  std::vector<std::vector<float>> inputs;
  std::vector<float> y(plan.outputs()[0].bytes / sizeof(float));
  spotweld::Arguments arguments{{"y", y.data()}};
  for (const spotweld::TensorInfo& input : plan.inputs()) {
    arguments[input.name] = inputs.emplace_back(input.bytes / sizeof(float), 0.5F).data();
  }
  run(plan, arguments);
  return expect("a corner of y", y[0], (4 * 16 * 0.25 + 0.5) * 0.5) ? 0 : 1;
}
