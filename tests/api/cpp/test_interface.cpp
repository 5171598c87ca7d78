// What only the C++ interface has: its spelling of the ops, and calls with pointers. The Python tests cover the rest.
#include <gtest/gtest.h>

#include <array>
#include <fstream>
#include <sstream>

#include "sample_graphs.hpp"

namespace {

using spotweld::Graph;

std::string print(const auto& thing) { return (std::ostringstream() << thing).str(); }

void expect_error(const auto& call, std::string_view message) {
  try {
    call();
    ADD_FAILURE() << "no error; expected " << message;
  } catch (const spotweld::Error& error) {
    EXPECT_NE(std::string_view(error.what()).find(message), std::string_view::npos) << error.what();
  }
}

TEST(Graph, EachMethodAndOperatorRecordsItsOp) {
  Graph g;
  const auto a = g.input("a", {2}, "float32");
  const auto b = g.input("b", {2}, "float32");
  const auto expect = [&](const spotweld::Tensor&, const std::string& call) {
    const std::string text = print(g);
    EXPECT_EQ(text.substr(text.rfind(" = ") + 3, call.size()), call);
  };
#define ONE(op) expect(g.op(a), #op "(%0");
#define TWO(op) expect(g.op(a, b), #op "(%0, %1");
#define ACTIVATION(op) ONE(op) TWO(op##_backward)
#define OPERATOR(sign, op) TWO(op) expect(a sign b, #op "(%0, %1)");
  // clang-format off
  ONE(neg) ONE(abs) ONE(sign) ONE(floor) ONE(ceil) ONE(reciprocal) ONE(sqrt) ONE(rsqrt) ONE(exp) ONE(log) ONE(sin)
  ONE(cos) ONE(erf) ONE(logical_not) ONE(sum) ONE(mean) ONE(max) ONE(min) ONE(absmax)
  TWO(fmod) TWO(pow) TWO(maximum) TWO(minimum)
  ACTIVATION(relu) ACTIVATION(leaky_relu) ACTIVATION(gelu) ACTIVATION(gelu_tanh) ACTIVATION(silu) ACTIVATION(sigmoid)
  ACTIVATION(tanh) ACTIVATION(hardswish) ACTIVATION(softplus) ACTIVATION(mish) ACTIVATION(elu)
  OPERATOR(+, add) OPERATOR(-, sub) OPERATOR(*, mul) OPERATOR(/, div) OPERATOR(==, equal) OPERATOR(!=, not_equal)
  OPERATOR(<, less) OPERATOR(<=, less_equal) OPERATOR(>, greater) OPERATOR(>=, greater_equal)
  TWO(logical_and) TWO(logical_or)
  expect(-a, "neg(%0)");
  // clang-format on
  expect(g.clamp(a, b, a), "clamp(%0, %1, %0)");
  const auto rows = g.input("rows", {4, 2}, "float32");
  const std::string text = print(g);
  const std::string own = text.substr(text.rfind('%'), text.rfind(": ") - text.rfind('%'));
  expect(g.batch_norm(rows, a, b, 0.5), "batch_norm(" + own + ", %0, %1, eps=0.5)");
  expect(g.frozen_norm(rows, a, b, b, a, 0.5), "frozen_norm(" + own + ", %0, %1, %1, %0, eps=0.5)");
  expect(g.batch_mean(rows), "batch_mean(");
  expect(g.batch_variance(rows), "batch_variance(");
  expect(g.group_norm(rows, 2, a, b, 0.5), "group_norm(" + own + ", %0, %1, eps=0.5, groups=2)");
  expect(g.layer_norm(a, {0}, b, a, 0.5), "layer_norm(%0, %1, %0, axes=[0], eps=0.5)");
  expect(g.rms_norm(a, {0}, b, 0.5), "rms_norm(%0, %1, axes=[0], eps=0.5)");
  expect(g.softmax(a), "softmax(%0, axis=-1)");
  expect(g.attention(rows, rows, rows, 0.5), "attention(" + own + ", " + own + ", " + own + ", scale=0.5)");
  expect(g.expand(a, {3, 2}), "expand(%0, shape=[3, 2])");
  expect(g.slice(a, 0, 1, 2), "slice(%0, axis=0, start=1, step=1, stop=2)");
  expect(g.concat({a, b, a}, -1), "concat(%0, %1, %0, axis=-1)");
  expect(g.pad(a, {1}, {0}, "reflect"), "pad(%0, after=[0], before=[1], mode=reflect)");
  expect(g.upsample(g.reshape(a, {1, 2, 1, 1}), {2, 3}), "upsample(");
  expect_error([&] { a + Graph().scalar("s"); }, "add: an operand belongs to another graph");
}

TEST(Graph, LogicalOperatorsTakeOnlyBool) {
  Graph g;
  const auto mask = g.input("mask", {2}, "bool");
  const auto count = g.input("count", {2}, "int32");
  g.output("y", (~mask & mask) | true);
  for (const char* call : {"logical_not(%0)", "logical_and(%2, %0)", "logical_or(%3, %4)"}) {
    EXPECT_NE(print(g).find(call), std::string::npos) << call;
  }
  expect_error([&] { ~count; }, "~: expected bool, got int32");
  expect_error([&] { return count & mask; }, "&: expected bool, got int32");
  expect_error([&] { mask | 2; }, "|: expected bool, got int64");
}

TEST(Graph, OneThatWasMovedFromSaysSo) {
  std::vector<Graph> graphs(2);
  graphs[1] = std::move(graphs[0]);
  expect_error([&] { graphs[0].scalar("s"); }, "moved from");
  expect_error([&] { return graphs[0].compile("cpu"); }, "moved from");
  expect_error([&] { graphs[0].save("moved.json"); }, "moved from");
  expect_error([&] { print(graphs[0]); }, "moved from");
}

TEST(Plan, OneThatWasMovedFromStillWorks) {
  Graph g;
  g.output("y", g.relu(g.input("x", {2}, "float32")));
  std::vector plans{g.compile("cpu")};
  std::vector moved(std::move_iterator(plans.begin()), std::move_iterator(plans.end()));
  std::move(plans.begin(), plans.end(), moved.begin());
  EXPECT_EQ(print(plans[0]), print(moved[0]));
}

TEST(Graph, AnyWorkspaceLimitSavesAndLoads) {
  Graph g;
  g.output("y", g.relu(g.input("x", {2}, "float32")));
  const spotweld::Plan plan = g.compile("cpu", {.workspace_limit = SIZE_MAX - 1});
  plan.save("plan.json");
  EXPECT_EQ(print(spotweld::load("plan.json")), print(plan));
}

TEST(Graph, OptionsAreRecordedAndSaved) {
  const std::vector<Graph> graphs = sample_graphs();
  EXPECT_NE(print(graphs[0]).find("conv(%0, %1, dilation=[1], groups=2, padding=[1, 0, 2, 1], stride=[2, 1])"),
            std::string::npos);
  EXPECT_NE(print(graphs[1]).find("max_pool(%0, padding=[1], propagate_nan=false, size=[3], stride=[2])"),
            std::string::npos);
  for (const Graph& graph : graphs) {
    graph.save("graph.json");
    EXPECT_EQ(print(Graph::load("graph.json")), print(graph));
  }
}

TEST(Plan, AnInputThatItOverwritesHasItsOwnMemory) {
  std::ofstream("updates.json") << R"({"format": "spotweld", "version": 2, "graph": {"ops": [
      {"op": "input", "operands": [], "dtype": "float32", "name": "state", "shape": [4], "strides": []},
      {"op": "input", "operands": [], "dtype": "float32", "name": "x", "shape": [4], "strides": []},
      {"op": "update", "operands": [0, 1]},
      {"op": "output", "operands": [1], "dtype": "float32", "name": "y", "strides": []}]}})";
  const spotweld::Plan plan = spotweld::load("updates.json", "cpu");
  alignas(16) std::array<float, 12> row{1, 2, 3, 4, 5, 6, 7, 8, 9};
  alignas(16) std::array<float, 4> y{};
  const auto run = [&](int x) { plan.run({{"state", &row[4]}, {"x", &row[x]}, {"y", y.data()}}, nullptr, 0); };
  for (const int x : {1, 4, 7})
    expect_error([&] { run(x); }, "state is overwritten, so it must not share memory with x");
  run(0);
  EXPECT_EQ(row, (std::array<float, 12>{1, 2, 3, 4, 1, 2, 3, 4, 9}));
}

class Run : public testing::Test {
 protected:
  static spotweld::Plan make_plan() {
    Graph g;
    const auto x = g.input("x", {4}, "float32");
    g.output("y", x * g.scalar("s") / g.sum(x));
    return g.compile("cpu");
  }

  void run(const spotweld::Arguments& arguments) { plan.run(arguments, &workspace[1], workspace.size() - 1); }

  spotweld::Plan plan = make_plan();
  std::vector<std::byte> workspace = std::vector<std::byte>(plan.workspace_bytes() + 1);
  alignas(16) std::array<float, 8> x{1, 1, 2, 4, 1, 0, 0, 0};
  alignas(16) std::array<float, 4> y{};
};

TEST_F(Run, InputsAndTheWorkspaceMayHaveAnyAlignment) {
  run({{"x", x.data()}, {"s", 8}, {"y", y.data()}});
  EXPECT_EQ(y, (std::array<float, 4>{1, 1, 2, 4}));
  run({{"x", &x[1]}, {"s", 4.0}, {"y", y.data()}});
  EXPECT_EQ(y, (std::array<float, 4>{0.5, 1, 2, 0.5}));
}

TEST_F(Run, AWrongArgumentIsNamedAndNothingIsWritten) {
  const auto refused = [&](const spotweld::Arguments& arguments, std::string_view message) {
    expect_error([&] { run(arguments); }, message);
  };
  refused({{"x", x.data()}, {"y", y.data()}}, "s is missing");
  refused({{"x", x.data()}, {"s", x.data()}, {"y", y.data()}}, "s must be a number, got a pointer");
  refused({{"x", 1.0}, {"s", 1}, {"y", y.data()}}, "x must be a pointer, got a number");
  refused({{"x", nullptr}, {"s", 1}, {"y", y.data()}}, "the pointer to x is null");
  refused({{"x", x.data()}, {"s", 1}, {"y", y.data()}, {"z", 1}}, "no input or output named z");
  refused({{"x", &x[1]}, {"s", 1}, {"y", &x[4]}}, "the output y overlaps x");
  refused({{"x", &workspace[16]}, {"s", 1}, {"y", y.data()}}, "the workspace overlaps x");
  refused({{"x", y.data()}, {"s", 1}, {"y", &x[1]}}, "y must be aligned to 16 bytes");
  expect_error(
      [&] {
        plan.run({{"x", x.data()}, {"s", 1}, {"y", y.data()}}, workspace.data(), 8);
      },
      "the workspace must have " + std::to_string(plan.workspace_bytes()) + " bytes, got 8");
  EXPECT_EQ(y, (std::array<float, 4>{}));
}

}  // namespace
