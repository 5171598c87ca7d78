#include "graph/graph.hpp"

#include <bit>
#include <limits>

#include "base/check.hpp"
#include "graph/ops.hpp"

namespace spotweld {
namespace {

/// Of the attributes, it takes those in which any number of otherwise equal nodes may differ.
std::size_t hash_node(Op op, const std::vector<NodeId>& args, const Shape& shape, const Attribute& attribute) {
  auto hash = static_cast<std::size_t>(op);
  const auto mix = [&](std::size_t value) { hash = (std::rotl(hash, 23) ^ value) * 0x9e3779b97f4a7c15; };
  std::ranges::for_each(args, mix);
  std::ranges::for_each(shape, mix);
  if (const auto* number = std::get_if<Number>(&attribute)) mix(number->bits);
  if (const auto* input = std::get_if<InputInfo>(&attribute)) mix(std::hash<std::string>{}(input->name));
  if (const auto* scalar = std::get_if<std::string>(&attribute)) mix(std::hash<std::string>{}(*scalar));
  if (const auto* map = std::get_if<IndexMap>(&attribute)) {
    for (const Coordinate& coordinate : *map) {
      mix(coordinate.offset);
      std::ranges::for_each(coordinate.steps, mix);
    }
  }
  const auto mix_window = [&](const Window& window) {
    for (const WindowAxis& axis : window) {
      for (const int64_t value : {axis.size, axis.stride, axis.dilation, axis.before, axis.after}) mix(value);
    }
  };
  if (const auto* window = std::get_if<Window>(&attribute)) mix_window(*window);
  if (const auto* term = std::get_if<Term>(&attribute)) mix_window(term->window);
  if (const auto* terms = std::get_if<std::vector<Term>>(&attribute)) mix_window(terms->front().window);
  if (const auto* resample = std::get_if<Resample>(&attribute)) {
    for (const AxisMap& axis : resample->axes) mix(to_number(axis.scale).bits);
  }
  return hash;
}

}  // namespace

double Node::number() const { return std::bit_cast<double>(as<Number>().bits); }

Tensor Graph::input(const std::string& name, const Shape& shape, DType dtype, const Strides& strides, bool aligned) {
  claim(name);
  const Tensor input = add(Op::Input, {}, shape, dtype, InputInfo{name, canonical_strides(shape, strides), aligned});
  inputs_.push_back(input.id);
  return input;
}

Tensor Graph::constant(double value, DType dtype, const Shape& shape) {
  check(is_float(dtype) || holds(dtype, value), "constant: {} is not a value of {}", value, name(dtype));
  return add(Op::Constant, {}, shape, dtype, to_number(value));
}

Tensor Graph::scalar(const std::string& name, DType dtype) {
  check(dtype == DType::Int32 || dtype >= DType::Float32, "scalar {}: expected float32, float64 or int32, got {}", name,
        spotweld::name(dtype));
  claim(name);
  const Tensor scalar = add(Op::Scalar, {}, {}, dtype, name);
  scalars_.push_back(scalar.id);
  return scalar;
}

Tensor Graph::index(const Shape& shape, int axis) {
  check(shape[axis] <= std::numeric_limits<std::int32_t>::max(), "index: axis {} of {} is too long for int32", axis,
        shape);
  return shape[axis] == 1 ? constant(0, DType::Int32, shape) : add(Op::Index, {}, shape, DType::Int32, Axes{axis});
}

void Graph::output(const std::string& name, Tensor value, int segment, const Strides& strides) {
  claim(name);
  outputs_.push_back(
      {.name = name, .value = value.id, .segment = segment, .strides = canonical_strides(value->shape, strides)});
}

void Graph::update(Tensor input, Tensor value) {
  check(input->op == Op::Input, "update: only an input can be updated, got the result of {}", name(input->op));
  const auto& info = input->as<InputInfo>();
  check(info.strides == dense_strides(input->shape), "update {}: it must be dense, got strides {}", info.name,
        info.strides);
  check(!updated_.contains(input.id), "update {}: it already has a new value", info.name);
  outputs_.push_back(
      {.name = info.name, .value = retype(value, input->dtype).id, .updates = input.id, .strides = info.strides});
  updated_.insert(input.id);
}

Tensor Graph::add(Op op, const std::vector<Tensor>& args, const Shape& shape, DType dtype, const Attribute& attribute) {
  check_shape(name(op), shape);
  std::vector<NodeId> ids;
  ids.reserve(args.size());
  for (const Tensor arg : args) {
    check(arg.graph == this, "{}: its operands belong to different graphs", name(op));
    ids.push_back(arg.id);
  }
  return {this, insert(op, std::move(ids), shape, dtype, attribute)};
}

NodeId Graph::insert(Op op, std::vector<NodeId> args, const Shape& shape, DType dtype, const Attribute& attribute) {
  const std::size_t hash = hash_node(op, args, shape, attribute);
  for (auto [known, end] = known_.equal_range(hash); known != end; ++known) {
    const Node& node = nodes_[known->second];
    if (node.op == op && node.args == args && node.shape == shape && node.dtype == dtype && node.attribute == attribute)
      return known->second;
  }
  check(size() < max_ops_, "{}: the graph has reached its limit of {} ops", name(op), max_ops_);
  known_.emplace(hash, size());
  nodes_.push_back({op, std::move(args), shape, dtype, attribute, label_});
  return size() - 1;
}

void Graph::claim(const std::string& name) {
  check(names_.insert(name).second, "graph: the name \"{}\" is already taken", name);
}

}  // namespace spotweld
