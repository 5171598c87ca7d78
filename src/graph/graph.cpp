#include "graph/graph.hpp"

#include <bit>
#include <limits>

#include "base/check.hpp"
#include "graph/ops.hpp"

namespace spotweld {
namespace {

void check_shape(std::string_view who, const Shape& shape) {
  check(length(shape) <= kMaxRank, "{}: rank {} is above the limit of {}", who, shape.size(), kMaxRank);
  int64_t room = std::numeric_limits<int64_t>::max() / 1024;  // Leaves byte counts and their sums room too.
  for (const int64_t size : shape) {
    check(size > 0, "{}: every size must be positive, got {}", who, shape);
    room /= size;
  }
  check(room > 0, "{}: shape {} has too many elements", who, shape);
}

}  // namespace

double Node::number() const { return std::bit_cast<double>(as<Number>().bits); }

Tensor Graph::input(const std::string& name, const Shape& shape, DType dtype, Strides strides, bool aligned) {
  check_shape("input " + name, shape);
  if (strides.empty()) strides = dense_strides(shape);
  check(strides.size() == shape.size(), "input {}: shape {} and strides {} differ in rank", name, shape, strides);
  for (int axis = 0; axis < length(shape); ++axis) {
    check(strides[axis] >= 0, "input {}: strides must not be negative, got {}", name, strides);
    if (shape[axis] == 1) strides[axis] = 0;
  }
  claim(name);
  const Tensor input = add(Op::Input, {}, shape, dtype, InputInfo{name, strides, aligned});
  inputs_.push_back(input.id);
  return input;
}

Tensor Graph::constant(double value, DType dtype, const Shape& shape) {
  return add(Op::Constant, {}, shape, dtype, to_number(value));
}

void Graph::output(const std::string& name, Tensor value, int segment) {
  check(value.graph == this, "output {}: the tensor belongs to another graph", name);
  check(segment == 0 || segment == 1, "output {}: the segment must be 0 or 1, got {}", name, segment);
  claim(name);
  outputs_.push_back({.name = name, .value = value.id, .segment = segment});
}

void Graph::update(Tensor input, Tensor value) {
  check(input.graph == this && value.graph == this, "update: a tensor belongs to another graph");
  check(input->op == Op::Input, "update: only an input can be updated, got the result of {}", name(input->op));
  const auto& info = input->as<InputInfo>();
  check(value->shape == input->shape, "update {}: expected shape {}, got {}", info.name, input->shape, value->shape);
  check(info.strides == dense_strides(input->shape), "update {}: it must be dense, got strides {}", info.name,
        info.strides);
  check(updated_.insert(input.id).second, "update {}: it already has a new value", info.name);
  outputs_.push_back({.name = info.name, .value = retype(value, input->dtype).id, .updates = input.id});
}

Tensor Graph::add(Op op, const std::vector<Tensor>& args, const Shape& shape, DType dtype, Attribute attribute) {
  check_shape(name(op), shape);
  std::vector<NodeId> ids;
  for (const Tensor arg : args) {
    check(arg.graph == this, "{}: its operands belong to different graphs", name(op));
    ids.push_back(arg.id);
  }
  const auto [known, is_new] = known_.try_emplace({ids, op, shape, dtype, attribute}, size());
  if (is_new) nodes_.push_back({op, std::move(ids), shape, dtype, std::move(attribute), label_});
  return {this, known->second};
}

void Graph::claim(const std::string& name) {
  check(names_.insert(name).second, "graph: the name \"{}\" is already taken", name);
}

}  // namespace spotweld
