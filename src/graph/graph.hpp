#pragma once

#include <bit>
#include <deque>
#include <limits>
#include <map>
#include <set>
#include <string>
#include <unordered_map>
#include <variant>
#include <vector>

#include "graph/axis_map.cuh"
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
  /// The channels of x and of the result fall into this many equal ranges, and the filter is K,R,S,C/groups.
  int64_t groups = 1;
  /// The rows of x fall into this many equal ranges, each with a filter of its own: w is batches * K by C.
  /// Only in a matrix product without groups.
  int64_t batches = 1;
  /// The filter lies as C,R,S,K, its taps in their usual order. Only in a transposed term that has a window, and no
  /// groups.
  bool swapped = false;
  /// An engine may round the operands, which are fp32, to 10 bits of mantissa.
  bool tf32 = false;

  auto operator<=>(const Term&) const = default;
};

/// A linear map of an image that is one of its height times one of its width. The transpose is its gradient.
/// A row has a height of 1, and a volume is mapped slice by slice.
struct Resample {
  std::array<AxisMap, 2> axes;
  bool transposed = false;

  bool operator==(const Resample&) const = default;
  /// About how many taps a pixel of the result has along an axis.
  [[nodiscard]] double taps(int axis) const;
};

/// A number kept as its bits, so that NaN and -0 order like any other.
struct Number {
  std::uint64_t bits = 0;

  auto operator<=>(const Number&) const = default;
};

inline Number to_number(double value) { return {std::bit_cast<std::uint64_t>(value)}; }

/// The ranks that a norm takes its statistics from.
struct Peers {
  int ranks = 1;
  int tag = 0;  ///< Tells the caller whose collective is due. Each norm needs its own, or two equal ones would merge.
  bool average_gradients = false;  ///< The gain's and the bias's are the mean over the ranks, not this rank's sums.
  bool backward = false;           ///< Set in the all-gather of the norm's gradient.

  auto operator<=>(const Peers&) const = default;
};

/// On a `Copy` of a filter: a contraction with it may round both operands to 8 bits, and clip the other one at `limit`.
struct Calibration {
  DType dtype = DType::Int8;
  double limit = 1;

  bool operator==(const Calibration&) const = default;
};

/// A scalar has its name; an index, a concatenation and a reduction their axes, in order; `Op::Wgrad` the term whose
/// filter it is for.
using Attribute = std::variant<std::monostate, InputInfo, std::string, Number, IndexMap, Axes, Window, Term,
                               std::vector<Term>, Resample, Peers, Calibration>;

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
  /// A weight gradient's, or a convolution's first.
  [[nodiscard]] const Term& term() const { return op == Op::Wgrad ? as<Term>() : as<std::vector<Term>>()[0]; }
  /// Whether it runs forward even if no output needs it, because other ranks wait for it.
  [[nodiscard]] bool is_awaited() const { return op == Op::AllGather && !as<Peers>().backward; }
  [[nodiscard]] bool is_calibrated() const { return std::holds_alternative<Calibration>(attribute); }
};

struct Output {
  std::string name;
  NodeId value = 0;
  int segment = 0;
  NodeId updates = -1;  ///< The input that it overwrites, if any. Every reader still sees the old value.
  Strides strides;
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
  static constexpr int kMaxOps = 100'000;

  explicit Graph(int max_ops = std::numeric_limits<int>::max()) : max_ops_(max_ops) {}

  Tensor input(const std::string& name, const Shape& shape, DType dtype, const Strides& strides, bool aligned);
  Tensor constant(double value, DType dtype = DType::Float32, const Shape& shape = {});
  /// A number that each call passes by value: float32, float64 or int32. Like a constant, a floating one keeps as much
  /// precision as the kernel that uses it has.
  Tensor scalar(const std::string& name, DType dtype = DType::Float32);
  /// Each element's coordinate along `axis`, as int32.
  Tensor index(const Shape& shape, int axis);

  /// Outputs are 16-byte aligned. The `strides` must keep the elements apart.
  void output(const std::string& name, Tensor value, int segment, const Strides& strides);
  /// Writes `value` over `input` in segment 0, as for a running statistic.
  void update(Tensor input, Tensor value);

  /// The caller may overwrite this input or output after segment 0, so segment 1 gets its own copy of what it needs.
  void mark_fleeting(const std::string& name) { fleeting_.insert(name); }

  /// Appends a node, or returns its equal. The ops in ops.hpp infer their results and then call this.
  Tensor add(Op op, const std::vector<Tensor>& args, const Shape& shape, DType dtype, const Attribute& attribute = {});

  /// Labels the nodes added from now on.
  void set_label(const std::string& label) { label_ = label; }

  [[nodiscard]] int size() const { return length(nodes_); }
  const Node& operator[](NodeId id) const { return nodes_[id]; }
  [[nodiscard]] const std::deque<Node>& nodes() const { return nodes_; }
  [[nodiscard]] const std::vector<NodeId>& inputs() const { return inputs_; }
  [[nodiscard]] const std::vector<NodeId>& scalars() const { return scalars_; }
  [[nodiscard]] const std::vector<Output>& outputs() const { return outputs_; }
  [[nodiscard]] const std::set<std::string>& fleeting() const { return fleeting_; }

 private:
  friend class Rewriter;  // It copies what has been checked once.

  NodeId insert(Op op, std::vector<NodeId> args, const Shape& shape, DType dtype, const Attribute& attribute);
  void claim(const std::string& name);

  int max_ops_;
  std::deque<Node> nodes_;                              // A deque keeps references valid while the graph grows.
  std::unordered_multimap<std::size_t, NodeId> known_;  ///< By the hash of what a node computes.
  std::vector<NodeId> inputs_;
  std::vector<NodeId> scalars_;
  std::vector<Output> outputs_;
  std::set<std::string> names_;
  std::set<std::string> fleeting_;
  std::set<NodeId> updated_;
  std::string label_;
};

inline const Node* Tensor::operator->() const { return &(*graph)[id]; }

}  // namespace spotweld
