#pragma once

#include <bit>
#include <deque>
#include <map>
#include <set>
#include <string>
#include <tuple>
#include <variant>
#include <vector>

#include "graph/dtype.hpp"
#include "graph/op.hpp"
#include "graph/shape.hpp"

namespace spotweld {

/// A node's position in its graph. Operands always come before their users.
using NodeId = int;

struct InputInfo {
  std::string name;
  Strides strides;
  bool aligned = true;  ///< The pointer is a multiple of 16 bytes.

  auto operator<=>(const InputInfo&) const = default;
};

/// One of the convolutions that an `Op::Conv` adds up. A transposed one is a data gradient (dgrad).
struct Term {
  Window window;
  bool transposed = false;

  auto operator<=>(const Term&) const = default;
};

/// A number kept as its bits, so that NaN and -0 order like any other.
struct Number {
  std::uint64_t bits = 0;

  auto operator<=>(const Number&) const = default;
};

inline Number to_number(double value) { return {std::bit_cast<std::uint64_t>(value)}; }

using Attribute = std::variant<std::monostate, InputInfo, Number, IndexMap, AxisRange, Window, std::vector<Term>>;

struct Node {
  Op op = Op::Constant;
  std::vector<NodeId> args;
  Shape shape;
  DType dtype = DType::Float32;  ///< The type in memory, should the planner store the value.
  Attribute attribute;
  std::string label;  ///< Where it came from, for reports.

  template <class T>
  [[nodiscard]] const T& as() const {
    return std::get<T>(attribute);
  }
  /// A constant's value, or a norm's epsilon.
  [[nodiscard]] double number() const;
};

struct Output {
  std::string name;
  NodeId value = 0;
  int segment = 0;
  NodeId updates = -1;  ///< The input that it overwrites, if any. Every reader still sees the old value.
};

class Graph;

/// A handle on a node. It is valid while its graph lives and stays in place.
struct Tensor {
  Graph* graph = nullptr;
  NodeId id = -1;

  explicit operator bool() const { return graph != nullptr; }
  bool operator==(const Tensor&) const = default;
  const Node* operator->() const;
  [[nodiscard]] Tensor arg(int index) const { return {graph, (*this)->args[index]}; }
  [[nodiscard]] int rank() const { return length((*this)->shape); }
};

/// Tensors and ops. A *segment* is a part that the caller runs in one call: 0 is forward, 1 backward.
class Graph {
 public:
  /// Empty `strides` mean dense.
  Tensor input(const std::string& name, const Shape& shape, DType dtype, Strides strides = {}, bool aligned = true);
  Tensor constant(double value, DType dtype = DType::Float32, const Shape& shape = {});

  /// Outputs are dense and 16-byte aligned.
  void output(const std::string& name, Tensor value, int segment = 0);
  /// Writes `value` over `input` in segment 0, as for a running statistic.
  void update(Tensor input, Tensor value);

  /// Appends a node, or returns its equal. The ops in ops.hpp check their operands and then call this.
  Tensor add(Op op, const std::vector<Tensor>& args, const Shape& shape, DType dtype, Attribute attribute = {});

  /// Labels the nodes added from now on.
  void set_label(std::string label) { label_ = std::move(label); }

  [[nodiscard]] int size() const { return length(nodes_); }
  const Node& operator[](NodeId id) const { return nodes_[id]; }
  [[nodiscard]] const std::vector<NodeId>& inputs() const { return inputs_; }
  [[nodiscard]] const std::vector<Output>& outputs() const { return outputs_; }

 private:
  void claim(const std::string& name);

  std::deque<Node> nodes_;  // A deque keeps references valid while the graph grows.
  std::map<std::tuple<std::vector<NodeId>, Op, Shape, DType, Attribute>, NodeId> known_;
  std::vector<NodeId> inputs_;
  std::vector<Output> outputs_;
  std::set<std::string> names_;
  std::set<NodeId> updated_;
  std::string label_;
};

inline const Node* Tensor::operator->() const { return &(*graph)[id]; }

}  // namespace spotweld
