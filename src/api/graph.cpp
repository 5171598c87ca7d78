// The C++ spelling of each op. It only makes records; the table in ops.cpp says what they mean.
#include "spotweld/graph.hpp"

#include <ostream>
#include <utility>

#include "api/compiled.hpp"
#include "base/check.hpp"

namespace spotweld::api {
namespace {

Recording& held(const std::shared_ptr<Recording>& recording, std::string_view who) {
  check(recording != nullptr, "{}: the graph or tensor has been moved from", who);
  return *recording;
}

}  // namespace

struct Recorder {
  using Operands = const std::vector<Operand>&;

  static Tensor add(const std::shared_ptr<Recording>& recording, std::string_view op, Operands operands,
                    Attributes attributes = {}) {
    Recording& graph = held(recording, op);
    Record record{std::string(op), {}, std::move(attributes)};
    for (const Operand& x : operands) {
      check(!x.tensor_ || x.tensor_->recording_ == recording, "{}: an operand belongs to another graph", op);
      record.operands.push_back(
          x.tensor_ ? x.tensor_->id_
                    : graph.add({"constant", {}, {{"value", x.number_}, {"dtype", std::string(x.dtype_)}}}));
    }
    return {recording, graph.add(std::move(record))};
  }

  /// An operator takes its graph from an operand.
  static Tensor add(std::string_view op, Operands operands) {
    for (const Operand& x : operands) {
      if (x.tensor_) return add(x.tensor_->recording_, op, operands);
    }
    fail("{}: expected at least one tensor", op);
  }

  /// On integers, a reader would take these operators to be bitwise.
  static Tensor add_logical(std::string_view sign, std::string_view op, Operands operands) {
    for (const Operand& x : operands) {
      const std::string dtype = x.tensor_ ? x.tensor_->dtype() : std::string(x.dtype_);
      check(dtype == "bool", "{}: expected bool, got {}; nothing is bitwise, and {} takes any type", sign, dtype, op);
    }
    return add(op, operands);
  }
};

namespace {

Tensor record(const std::shared_ptr<Recording>& recording, std::string_view op, Recorder::Operands operands,
              Attributes attributes = {}) {
  return Recorder::add(recording, op, operands, std::move(attributes));
}

/// Files of version 1 lack the option.
Attributes with_tf32(bool tf32, Attributes rest = {}) {
  if (tf32) rest.insert({"tf32", true});
  return rest;
}

Attributes conv_attributes(const ConvOptions& options, Attributes rest = {}) {
  rest.insert({{"stride", options.stride.values},
               {"padding", options.padding.values},
               {"dilation", options.dilation.values},
               {"groups", options.groups}});
  return with_tf32(options.tf32, std::move(rest));
}

Attributes pool_attributes(const Extents& size, const auto& options, Attributes rest) {
  rest.insert({{"size", size.values}, {"stride", options.stride.values}, {"padding", options.padding.values}});
  return rest;
}

}  // namespace

Shape Tensor::shape() const { return held(recording_, "shape").shape(id_); }
std::string Tensor::dtype() const { return std::string(held(recording_, "dtype").dtype(id_)); }

Graph::Graph() : recording_(std::make_shared<Recording>()) {}

Plan Graph::compile(std::string_view device, const CompileOptions& options) const {
  const std::size_t bytes = options.workspace_limit.value_or(SIZE_MAX);
  const int64_t limit = std::in_range<int64_t>(bytes) ? static_cast<int64_t>(bytes) : -1;
  return Plan(Compiled::make(held(recording_, "compile").records(), {Target(device), limit}));
}

void Graph::save(const std::filesystem::path& path) const { held(recording_, "save").save(path); }

Graph Graph::load(const std::filesystem::path& path) {
  Graph graph;
  graph.recording_ = Recording::load(path);
  return graph;
}

std::ostream& operator<<(std::ostream& stream, const Graph& graph) {
  return stream << held(graph.recording_, "print").to_string();
}

Tensor Graph::input(std::string_view name, const Shape& shape, std::string_view dtype, const Strides& strides) {
  return record(recording_, "input", {},
                {{"name", std::string(name)}, {"shape", shape}, {"dtype", std::string(dtype)}, {"strides", strides}});
}

Tensor Graph::scalar(std::string_view name, std::string_view dtype) {
  return record(recording_, "scalar", {}, {{"name", std::string(name)}, {"dtype", std::string(dtype)}});
}

void Graph::output(std::string_view name, const Tensor& x, std::string_view dtype, const Strides& strides) {
  record(
      recording_, "output", {x},
      {{"name", std::string(name)}, {"dtype", dtype.empty() ? x.dtype() : std::string(dtype)}, {"strides", strides}});
}

Tensor Graph::neg(const Tensor& x) { return record(recording_, "neg", {x}); }
Tensor Graph::abs(const Tensor& x) { return record(recording_, "abs", {x}); }
Tensor Graph::exp(const Tensor& x) { return record(recording_, "exp", {x}); }
Tensor Graph::log(const Tensor& x) { return record(recording_, "log", {x}); }
Tensor Graph::sqrt(const Tensor& x) { return record(recording_, "sqrt", {x}); }
Tensor Graph::rsqrt(const Tensor& x) { return record(recording_, "rsqrt", {x}); }
Tensor Graph::sign(const Tensor& x) { return record(recording_, "sign", {x}); }
Tensor Graph::floor(const Tensor& x) { return record(recording_, "floor", {x}); }
Tensor Graph::ceil(const Tensor& x) { return record(recording_, "ceil", {x}); }
Tensor Graph::reciprocal(const Tensor& x) { return record(recording_, "reciprocal", {x}); }
Tensor Graph::sin(const Tensor& x) { return record(recording_, "sin", {x}); }
Tensor Graph::cos(const Tensor& x) { return record(recording_, "cos", {x}); }
Tensor Graph::erf(const Tensor& x) { return record(recording_, "erf", {x}); }
Tensor Graph::add(const Operand& a, const Operand& b) { return record(recording_, "add", {a, b}); }
Tensor Graph::sub(const Operand& a, const Operand& b) { return record(recording_, "sub", {a, b}); }
Tensor Graph::mul(const Operand& a, const Operand& b) { return record(recording_, "mul", {a, b}); }
Tensor Graph::div(const Operand& a, const Operand& b) { return record(recording_, "div", {a, b}); }
Tensor Graph::fmod(const Operand& a, const Operand& b) { return record(recording_, "fmod", {a, b}); }
Tensor Graph::pow(const Operand& a, const Operand& b) { return record(recording_, "pow", {a, b}); }
Tensor Graph::maximum(const Operand& a, const Operand& b) { return record(recording_, "maximum", {a, b}); }
Tensor Graph::minimum(const Operand& a, const Operand& b) { return record(recording_, "minimum", {a, b}); }

Tensor Graph::equal(const Operand& a, const Operand& b) { return record(recording_, "equal", {a, b}); }
Tensor Graph::not_equal(const Operand& a, const Operand& b) { return record(recording_, "not_equal", {a, b}); }
Tensor Graph::less(const Operand& a, const Operand& b) { return record(recording_, "less", {a, b}); }
Tensor Graph::less_equal(const Operand& a, const Operand& b) { return record(recording_, "less_equal", {a, b}); }
Tensor Graph::greater(const Operand& a, const Operand& b) { return record(recording_, "greater", {a, b}); }
Tensor Graph::greater_equal(const Operand& a, const Operand& b) { return record(recording_, "greater_equal", {a, b}); }
Tensor Graph::logical_not(const Tensor& x) { return record(recording_, "logical_not", {x}); }
Tensor Graph::logical_and(const Operand& a, const Operand& b) { return record(recording_, "logical_and", {a, b}); }
Tensor Graph::logical_or(const Operand& a, const Operand& b) { return record(recording_, "logical_or", {a, b}); }
Tensor Graph::select(const Tensor& condition, const Operand& a, const Operand& b) {
  return record(recording_, "select", {condition, a, b});
}
Tensor Graph::index(const Tensor& x, int64_t axis) { return record(recording_, "index", {x}, {{"axis", axis}}); }
Tensor Graph::cast(const Tensor& x, std::string_view dtype) {
  return record(recording_, "cast", {x}, {{"dtype", std::string(dtype)}});
}

Tensor Graph::relu(const Tensor& x) { return record(recording_, "relu", {x}); }
Tensor Graph::leaky_relu(const Tensor& x, const Operand& slope) { return record(recording_, "leaky_relu", {x, slope}); }
Tensor Graph::elu(const Tensor& x, const Operand& alpha) { return record(recording_, "elu", {x, alpha}); }
Tensor Graph::gelu(const Tensor& x) { return record(recording_, "gelu", {x}); }
Tensor Graph::gelu_tanh(const Tensor& x) { return record(recording_, "gelu_tanh", {x}); }
Tensor Graph::silu(const Tensor& x) { return record(recording_, "silu", {x}); }
Tensor Graph::sigmoid(const Tensor& x) { return record(recording_, "sigmoid", {x}); }
Tensor Graph::tanh(const Tensor& x) { return record(recording_, "tanh", {x}); }
Tensor Graph::hardswish(const Tensor& x) { return record(recording_, "hardswish", {x}); }
Tensor Graph::softplus(const Tensor& x) { return record(recording_, "softplus", {x}); }
Tensor Graph::mish(const Tensor& x) { return record(recording_, "mish", {x}); }
Tensor Graph::clamp(const Tensor& x, const Operand& low, const Operand& high) {
  return record(recording_, "clamp", {x, low, high});
}

Tensor Graph::relu_backward(const Tensor& dy, const Tensor& x) { return record(recording_, "relu_backward", {dy, x}); }
Tensor Graph::leaky_relu_backward(const Tensor& dy, const Tensor& x, const Operand& slope) {
  return record(recording_, "leaky_relu_backward", {dy, x, slope});
}
Tensor Graph::elu_backward(const Tensor& dy, const Tensor& x, const Operand& alpha) {
  return record(recording_, "elu_backward", {dy, x, alpha});
}
Tensor Graph::gelu_backward(const Tensor& dy, const Tensor& x) { return record(recording_, "gelu_backward", {dy, x}); }
Tensor Graph::gelu_tanh_backward(const Tensor& dy, const Tensor& x) {
  return record(recording_, "gelu_tanh_backward", {dy, x});
}
Tensor Graph::silu_backward(const Tensor& dy, const Tensor& x) { return record(recording_, "silu_backward", {dy, x}); }
Tensor Graph::sigmoid_backward(const Tensor& dy, const Tensor& x) {
  return record(recording_, "sigmoid_backward", {dy, x});
}
Tensor Graph::tanh_backward(const Tensor& dy, const Tensor& x) { return record(recording_, "tanh_backward", {dy, x}); }
Tensor Graph::hardswish_backward(const Tensor& dy, const Tensor& x) {
  return record(recording_, "hardswish_backward", {dy, x});
}
Tensor Graph::softplus_backward(const Tensor& dy, const Tensor& x) {
  return record(recording_, "softplus_backward", {dy, x});
}
Tensor Graph::mish_backward(const Tensor& dy, const Tensor& x) { return record(recording_, "mish_backward", {dy, x}); }
Tensor Graph::clamp_backward(const Tensor& dy, const Tensor& x, const Operand& low, const Operand& high) {
  return record(recording_, "clamp_backward", {dy, x, low, high});
}

Tensor Graph::sum(const Tensor& x, const Axes& axes) { return record(recording_, "sum", {x}, {{"axes", axes}}); }
Tensor Graph::mean(const Tensor& x, const Axes& axes) { return record(recording_, "mean", {x}, {{"axes", axes}}); }
Tensor Graph::max(const Tensor& x, const Axes& axes) { return record(recording_, "max", {x}, {{"axes", axes}}); }
Tensor Graph::min(const Tensor& x, const Axes& axes) { return record(recording_, "min", {x}, {{"axes", axes}}); }
Tensor Graph::absmax(const Tensor& x, const Axes& axes) { return record(recording_, "absmax", {x}, {{"axes", axes}}); }

Tensor Graph::matmul(const Tensor& a, const Tensor& b, bool tf32) {
  return record(recording_, "matmul", {a, b}, with_tf32(tf32));
}
Tensor Graph::conv(const Tensor& x, const Tensor& w, const ConvOptions& options) {
  return record(recording_, "conv", {x, w}, conv_attributes(options));
}
Tensor Graph::dgrad(const Tensor& dy, const Tensor& w, const Shape& shape, const ConvOptions& options) {
  return record(recording_, "dgrad", {dy, w}, conv_attributes(options, {{"shape", shape}}));
}
Tensor Graph::wgrad(const Tensor& dy, const Tensor& x, const Shape& shape, const ConvOptions& options) {
  return record(recording_, "wgrad", {dy, x}, conv_attributes(options, {{"shape", shape}}));
}

Tensor Graph::max_pool(const Tensor& x, const Extents& size, const MaxPoolOptions& options) {
  return record(recording_, "max_pool", {x},
                pool_attributes(size, options, {{"propagate_nan", options.propagate_nan}}));
}
Tensor Graph::max_pool_index(const Tensor& x, const Extents& size, const MaxPoolOptions& options) {
  return record(recording_, "max_pool_index", {x},
                pool_attributes(size, options, {{"propagate_nan", options.propagate_nan}}));
}
Tensor Graph::max_pool_backward(const Tensor& dy, const Tensor& index, const Shape& shape, const Extents& size,
                                const PoolOptions& options) {
  return record(recording_, "max_pool_backward", {dy, index}, pool_attributes(size, options, {{"shape", shape}}));
}
Tensor Graph::avg_pool(const Tensor& x, const Extents& size, const AvgPoolOptions& options) {
  return record(recording_, "avg_pool", {x},
                pool_attributes(size, options, {{"count_padding", options.count_padding}}));
}
Tensor Graph::avg_pool_backward(const Tensor& dy, const Shape& shape, const Extents& size,
                                const AvgPoolOptions& options) {
  return record(recording_, "avg_pool_backward", {dy},
                pool_attributes(size, options, {{"shape", shape}, {"count_padding", options.count_padding}}));
}

Tensor Graph::batch_norm(const Tensor& x, const Operand& gain, const Operand& bias, double eps) {
  return record(recording_, "batch_norm", {x, gain, bias}, {{"eps", eps}});
}
Tensor Graph::batch_mean(const Tensor& x) { return record(recording_, "batch_mean", {x}); }
Tensor Graph::batch_variance(const Tensor& x) { return record(recording_, "batch_variance", {x}); }
Tensor Graph::frozen_norm(const Tensor& x, const Operand& gain, const Operand& bias, const Operand& mean,
                          const Operand& variance, double eps) {
  return record(recording_, "frozen_norm", {x, gain, bias, mean, variance}, {{"eps", eps}});
}

Tensor Graph::group_norm(const Tensor& x, int64_t groups, const Operand& gain, const Operand& bias, double eps) {
  return record(recording_, "group_norm", {x, gain, bias}, {{"groups", groups}, {"eps", eps}});
}
Tensor Graph::layer_norm(const Tensor& x, const Axes& axes, const Operand& gain, const Operand& bias, double eps) {
  return record(recording_, "layer_norm", {x, gain, bias}, {{"axes", axes}, {"eps", eps}});
}
Tensor Graph::rms_norm(const Tensor& x, const Axes& axes, const Operand& gain, double eps) {
  return record(recording_, "rms_norm", {x, gain}, {{"axes", axes}, {"eps", eps}});
}

Tensor Graph::softmax(const Tensor& x, int64_t axis) { return record(recording_, "softmax", {x}, {{"axis", axis}}); }
Tensor Graph::attention(const Tensor& q, const Tensor& k, const Tensor& v, double scale) {
  return record(recording_, "attention", {q, k, v}, {{"scale", scale}});
}

Tensor Graph::reshape(const Tensor& x, const Shape& shape) {
  return record(recording_, "reshape", {x}, {{"shape", shape}});
}
Tensor Graph::transpose(const Tensor& x, const Axes& axes) {
  return record(recording_, "transpose", {x}, {{"axes", axes}});
}
Tensor Graph::expand(const Tensor& x, const Shape& shape) {
  return record(recording_, "expand", {x}, {{"shape", shape}});
}
Tensor Graph::slice(const Tensor& x, int64_t axis, int64_t start, int64_t stop, int64_t step) {
  return record(recording_, "slice", {x}, {{"axis", axis}, {"start", start}, {"stop", stop}, {"step", step}});
}

Tensor Graph::concat(const std::vector<Tensor>& xs, int64_t axis) {
  return record(recording_, "concat", {xs.begin(), xs.end()}, {{"axis", axis}});
}

Tensor Graph::pad(const Tensor& x, const Shape& before, const Shape& after, std::string_view mode) {
  return record(recording_, "pad", {x}, {{"before", before}, {"after", after}, {"mode", std::string(mode)}});
}

Tensor Graph::upsample(const Tensor& x, const Extents& factor) {
  return record(recording_, "upsample", {x}, {{"factor", factor.values}});
}

Tensor Graph::interpolate(const Tensor& x, const Extents& size, std::string_view mode, bool align_corners) {
  return record(recording_, "interpolate", {x},
                {{"size", size.values}, {"mode", std::string(mode)}, {"align_corners", align_corners}});
}

Tensor Graph::gradient(const Tensor& y, const Tensor& x, const Tensor& dy) {
  return record(recording_, "gradient", {y, x, dy});
}

Tensor operator-(const Tensor& x) { return Recorder::add("neg", {x}); }
Tensor operator~(const Tensor& x) { return Recorder::add_logical("~", "logical_not", {x}); }
Tensor operator+(const Operand& a, const Operand& b) { return Recorder::add("add", {a, b}); }
Tensor operator-(const Operand& a, const Operand& b) { return Recorder::add("sub", {a, b}); }
Tensor operator*(const Operand& a, const Operand& b) { return Recorder::add("mul", {a, b}); }
Tensor operator/(const Operand& a, const Operand& b) { return Recorder::add("div", {a, b}); }
Tensor operator==(const Operand& a, const Operand& b) { return Recorder::add("equal", {a, b}); }
Tensor operator!=(const Operand& a, const Operand& b) { return Recorder::add("not_equal", {a, b}); }
Tensor operator<(const Operand& a, const Operand& b) { return Recorder::add("less", {a, b}); }
Tensor operator<=(const Operand& a, const Operand& b) { return Recorder::add("less_equal", {a, b}); }
Tensor operator>(const Operand& a, const Operand& b) { return Recorder::add("greater", {a, b}); }
Tensor operator>=(const Operand& a, const Operand& b) { return Recorder::add("greater_equal", {a, b}); }
Tensor operator&(const Operand& a, const Operand& b) { return Recorder::add_logical("&", "logical_and", {a, b}); }
Tensor operator|(const Operand& a, const Operand& b) { return Recorder::add_logical("|", "logical_or", {a, b}); }

}  // namespace spotweld::api
