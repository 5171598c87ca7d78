// Graphs of tensors. Include <spotweld/spotweld.hpp>; docs/ops.md defines each op.
#pragma once

#include <concepts>
#include <optional>
#include <type_traits>

#include "spotweld/plan.hpp"

namespace spotweld::api {

class Recording;

/// A value in a graph, which it keeps alive. It takes memory only if it is an input or an output, or if the plan
/// has to pass it between kernels.
class Tensor {
 public:
  [[nodiscard]] Shape shape() const;
  [[nodiscard]] std::string dtype() const;

 private:
  friend struct Recorder;

  Tensor(std::shared_ptr<Recording> recording, int id) : recording_(std::move(recording)), id_(id) {}

  std::shared_ptr<Recording> recording_;
  int id_;
};

/// What a pointwise op takes: a tensor or a number.
class Operand {
 public:
  Operand(const Tensor& tensor) : tensor_(tensor) {}  // NOLINT(google-explicit-constructor)
  template <class T>
  requires std::is_arithmetic_v<T> Operand(T number)  // NOLINT(google-explicit-constructor)
      : number_(static_cast<double>(number)),
        dtype_(std::same_as<T, bool> ? "bool" : (std::integral<T> ? "int64" : "float32")) {}

 private:
  friend struct Recorder;

  std::optional<Tensor> tensor_;
  double number_ = 0;
  std::string_view dtype_;
};

/// One number for all spatial axes of an image, or one for each. Padding may also have two for each: before and after.
struct Extents {
  Extents() = default;
  Extents(std::int64_t both) : values{both} {}                         // NOLINT(google-explicit-constructor)
  Extents(std::initializer_list<std::int64_t> list) : values(list) {}  // NOLINT(google-explicit-constructor)

  std::vector<std::int64_t> values;
};

struct ConvOptions {
  Extents stride = 1;
  Extents padding = 0;
  Extents dilation = 1;
  std::int64_t groups = 1;
  bool tf32 = false;  ///< A GPU may round fp32 operands to 10 bits of mantissa, and use its tensor cores.
};

struct PoolOptions {
  Extents stride = {};  ///< The window's size by default.
  Extents padding = 0;
};

struct MaxPoolOptions {
  Extents stride = {};
  Extents padding = 0;
  bool propagate_nan = true;
};

struct AvgPoolOptions {
  Extents stride = {};
  Extents padding = 0;
  bool count_padding = true;
};

struct CompileOptions {
  std::optional<std::size_t> workspace_limit = {};  ///< In bytes.
};

/// Negative axes count from the end.
using Axes = std::vector<std::int64_t>;

/// Each op checks its operands at once. If it throws, the graph computes what it did before.
/// A dtype has its name in PyTorch, such as "bfloat16" or "float8_e4m3fn".
class Graph {
 public:
  Graph();

  /// Without strides, a tensor of rank 4 is channels-last and any other row-major.
  Tensor input(std::string_view name, const Shape& shape, std::string_view dtype, const Strides& strides = {});
  /// A number that each call passes by value.
  Tensor scalar(std::string_view name, std::string_view dtype = "float32");
  /// Without a dtype, that of `x`.
  void output(std::string_view name, const Tensor& x, std::string_view dtype = {}, const Strides& strides = {});

  // Pointwise ops broadcast as NumPy does.

  Tensor neg(const Tensor& x);
  Tensor abs(const Tensor& x);
  Tensor exp(const Tensor& x);
  Tensor log(const Tensor& x);
  Tensor sqrt(const Tensor& x);
  Tensor rsqrt(const Tensor& x);
  Tensor sign(const Tensor& x);
  Tensor floor(const Tensor& x);
  Tensor ceil(const Tensor& x);
  Tensor reciprocal(const Tensor& x);
  Tensor sin(const Tensor& x);
  Tensor cos(const Tensor& x);
  Tensor erf(const Tensor& x);
  Tensor add(const Operand& a, const Operand& b);
  Tensor sub(const Operand& a, const Operand& b);
  Tensor mul(const Operand& a, const Operand& b);
  Tensor div(const Operand& a, const Operand& b);
  Tensor fmod(const Operand& a, const Operand& b);
  Tensor pow(const Operand& a, const Operand& b);
  Tensor maximum(const Operand& a, const Operand& b);
  Tensor minimum(const Operand& a, const Operand& b);

  Tensor equal(const Operand& a, const Operand& b);
  Tensor not_equal(const Operand& a, const Operand& b);
  Tensor less(const Operand& a, const Operand& b);
  Tensor less_equal(const Operand& a, const Operand& b);
  Tensor greater(const Operand& a, const Operand& b);
  Tensor greater_equal(const Operand& a, const Operand& b);
  Tensor logical_not(const Tensor& x);
  Tensor logical_and(const Operand& a, const Operand& b);
  Tensor logical_or(const Operand& a, const Operand& b);
  Tensor select(const Tensor& condition, const Operand& a, const Operand& b);
  /// Each element's position along an axis of `x`.
  Tensor index(const Tensor& x, std::int64_t axis);
  Tensor cast(const Tensor& x, std::string_view dtype);

  // Activations. A backward op takes the result's gradient, then what the forward op took.

  Tensor relu(const Tensor& x);
  Tensor leaky_relu(const Tensor& x, const Operand& slope = 0.01);
  Tensor elu(const Tensor& x, const Operand& alpha = 1.0);
  Tensor gelu(const Tensor& x);
  Tensor gelu_tanh(const Tensor& x);
  Tensor silu(const Tensor& x);
  Tensor sigmoid(const Tensor& x);
  Tensor tanh(const Tensor& x);
  Tensor hardswish(const Tensor& x);
  Tensor softplus(const Tensor& x);
  Tensor mish(const Tensor& x);
  Tensor clamp(const Tensor& x, const Operand& low, const Operand& high);

  Tensor relu_backward(const Tensor& dy, const Tensor& x);
  Tensor leaky_relu_backward(const Tensor& dy, const Tensor& x, const Operand& slope = 0.01);
  Tensor elu_backward(const Tensor& dy, const Tensor& x, const Operand& alpha = 1.0);
  Tensor gelu_backward(const Tensor& dy, const Tensor& x);
  Tensor gelu_tanh_backward(const Tensor& dy, const Tensor& x);
  Tensor silu_backward(const Tensor& dy, const Tensor& x);
  Tensor sigmoid_backward(const Tensor& dy, const Tensor& x);
  Tensor tanh_backward(const Tensor& dy, const Tensor& x);
  Tensor hardswish_backward(const Tensor& dy, const Tensor& x);
  Tensor softplus_backward(const Tensor& dy, const Tensor& x);
  Tensor mish_backward(const Tensor& dy, const Tensor& x);
  Tensor clamp_backward(const Tensor& dy, const Tensor& x, const Operand& low, const Operand& high);

  // Reductions keep their axes, with size 1. Without axes they reduce all.

  Tensor sum(const Tensor& x, const Axes& axes = {});
  Tensor mean(const Tensor& x, const Axes& axes = {});
  Tensor max(const Tensor& x, const Axes& axes = {});
  Tensor min(const Tensor& x, const Axes& axes = {});
  Tensor absmax(const Tensor& x, const Axes& axes = {});

  // Contractions.

  Tensor matmul(const Tensor& a, const Tensor& b, bool tf32 = false);
  Tensor conv(const Tensor& x, const Tensor& w, const ConvOptions& options = {});
  /// The gradient of `conv` for an x of `shape`.
  Tensor dgrad(const Tensor& dy, const Tensor& w, const Shape& shape, const ConvOptions& options = {});
  /// The gradient of `conv` for a w of `shape`.
  Tensor wgrad(const Tensor& dy, const Tensor& x, const Shape& shape, const ConvOptions& options = {});

  // Pooling. A backward op takes the shape of x.

  Tensor max_pool(const Tensor& x, const Extents& size, const MaxPoolOptions& options = {});
  /// Where in its window each maximum lies, counted along the window's rows.
  Tensor max_pool_index(const Tensor& x, const Extents& size, const MaxPoolOptions& options = {});
  Tensor max_pool_backward(const Tensor& dy, const Tensor& index, const Shape& shape, const Extents& size,
                           const PoolOptions& options = {});
  Tensor avg_pool(const Tensor& x, const Extents& size, const AvgPoolOptions& options = {});
  Tensor avg_pool_backward(const Tensor& dy, const Shape& shape, const Extents& size,
                           const AvgPoolOptions& options = {});

  // Batch norms over all axes but axis 1. The other operands have a value for each channel, or are numbers.

  /// With the batch's own statistics, as in training.
  Tensor batch_norm(const Tensor& x, const Operand& gain = 1, const Operand& bias = 0, double eps = 1e-5);
  Tensor batch_mean(const Tensor& x);
  /// Biased.
  Tensor batch_variance(const Tensor& x);
  Tensor frozen_norm(const Tensor& x, const Operand& gain, const Operand& bias, const Operand& mean,
                     const Operand& variance, double eps = 1e-5);

  // Norms within each sample.

  /// Over the pixels and each of `groups` ranges of axis 1. With a group for each channel it is an instance norm.
  Tensor group_norm(const Tensor& x, std::int64_t groups, const Operand& gain = 1, const Operand& bias = 0,
                    double eps = 1e-5);
  /// Here the gain and the bias broadcast as in pointwise ops.
  Tensor layer_norm(const Tensor& x, const Axes& axes, const Operand& gain = 1, const Operand& bias = 0,
                    double eps = 1e-5);
  Tensor rms_norm(const Tensor& x, const Axes& axes, const Operand& gain = 1, double eps = 1e-5);

  Tensor softmax(const Tensor& x, std::int64_t axis = -1);
  /// The softmax of `scale` times q times the transpose of k, times v.
  Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v, double scale);

  // Shapes, as in NumPy.

  Tensor reshape(const Tensor& x, const Shape& shape);
  Tensor transpose(const Tensor& x, const Axes& axes);
  /// Broadcasts.
  Tensor expand(const Tensor& x, const Shape& shape);
  /// `start:stop:step` along one axis.
  Tensor slice(const Tensor& x, std::int64_t axis, std::int64_t start, std::int64_t stop, std::int64_t step = 1);
  Tensor concat(const std::vector<Tensor>& xs, std::int64_t axis);
  /// An amount for each axis. The mode is "zeros", "reflect", "replicate" or "circular".
  Tensor pad(const Tensor& x, const Shape& before, const Shape& after, std::string_view mode = "zeros");
  /// Repeats each pixel.
  Tensor upsample(const Tensor& x, const Extents& factor);
  /// Resizes an image as PyTorch does. The mode is "nearest", "nearest-exact" or "area"; or for rank 3, 4 or 5,
  /// "linear", "bilinear" or "trilinear".
  Tensor interpolate(const Tensor& x, const Extents& size, std::string_view mode = "nearest",
                     bool align_corners = false);

  /// The gradient for `x`, given the gradient `dy` of `y`.
  Tensor gradient(const Tensor& y, const Tensor& x, const Tensor& dy);

  /// For "cpu", "cuda" or "cuda:N". An architecture such as "sm_90" needs no GPU; its plan saves but does not run.
  [[nodiscard]] Plan compile(std::string_view device, const CompileOptions& options = {}) const;

  void save(const std::filesystem::path& path) const;
  /// Reads a graph, or the graph of a plan.
  static Graph load(const std::filesystem::path& path);

  /// Prints one op a line.
  friend std::ostream& operator<<(std::ostream& stream, const Graph& graph);

  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;
  Graph(Graph&&) = default;
  Graph& operator=(Graph&&) = default;
  ~Graph() = default;

 private:
  std::shared_ptr<Recording> recording_;
};

Tensor operator-(const Tensor& x);
Tensor operator+(const Operand& a, const Operand& b);
Tensor operator-(const Operand& a, const Operand& b);
Tensor operator*(const Operand& a, const Operand& b);
Tensor operator/(const Operand& a, const Operand& b);
Tensor operator==(const Operand& a, const Operand& b);
Tensor operator!=(const Operand& a, const Operand& b);
Tensor operator<(const Operand& a, const Operand& b);
Tensor operator<=(const Operand& a, const Operand& b);
Tensor operator>(const Operand& a, const Operand& b);
Tensor operator>=(const Operand& a, const Operand& b);
/// These three take only bool.
Tensor operator~(const Tensor& x);
Tensor operator&(const Operand& a, const Operand& b);
Tensor operator|(const Operand& a, const Operand& b);

}  // namespace spotweld::api
