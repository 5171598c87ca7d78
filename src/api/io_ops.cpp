// What a graph takes and gives, and the records that only speak to the planner.
#include <utility>

#include "api/ops.hpp"
#include "base/check.hpp"

namespace spotweld::api {
namespace {

TensorInfo describe(const Record& record, const Shape& shape, Strides strides) {
  const std::string who = record.op + " " + record.text("name");
  check(!record.text("name").empty(), "{}: the name must not be empty", record.op);
  check_shape(who, shape, kMaxElements);
  if (strides.empty()) {
    strides = shape;
    const Order order = default_order(length(shape));
    for (int64_t step = 1, i = length(order) - 1; i >= 0; --i) step *= std::exchange(strides[order[i]], step);
  }
  check(strides.size() == shape.size(), "{}: shape {} and strides {} differ in rank", who, shape, strides);
  int64_t span = 1;
  for (int axis = 0; axis < length(shape); ++axis) {
    check(strides[axis] >= 0, "{}: strides must not be negative, got {}", who, strides);
    check(strides[axis] <= kMaxElements / shape[axis], "{}: strides {} are too large", who, strides);
    span += (shape[axis] - 1) * strides[axis];
  }
  const std::string& dtype = record.text("dtype");
  return {record.text("name"), shape, dtype, strides, static_cast<std::size_t>(span * size_of(parse_dtype(dtype)))};
}

}  // namespace

Value lower_input(const Call& call) {
  auto& [graph, inputs, outputs, layouts, rewrites] = call.lowered;
  const std::size_t position = graph.inputs().size();
  const bool is_replaced = position < layouts.size();
  const TensorInfo info = describe(call.record, call.record.integers("shape"),
                                   is_replaced ? layouts[position].strides : call.record.integers("strides"));
  const bool aligned =
      is_replaced ? layouts[position].aligned : !call.record.has("aligned") || call.record.flag("aligned");
  const Order order =
      natural_order(info.shape, call.wanted ? call.wanted(length(info.shape)) : memory_order(info.shape, info.strides));
  const core::Tensor x = graph.input(info.name, permute(info.shape, order), parse_dtype(info.dtype),
                                     permute(info.strides, order), aligned);
  inputs.push_back(info);
  if (!is_replaced) layouts.push_back({canonical_strides(info.shape, info.strides), aligned});
  return {x, info.shape, order};
}

Value lower_scalar(const Call& call) {
  TensorInfo info = describe(call.record, {}, {});
  info.is_scalar = true;
  const core::Tensor x = call.lowered.graph.scalar(info.name, parse_dtype(info.dtype));
  call.lowered.inputs.push_back(info);
  return {x};
}

Value lower_constant(const Call& call) {
  const double value = call.record.number("value");
  return {call.lowered.graph.constant(value, parse_dtype(call.record.text("dtype")))};
}

Value lower_output(const Call& call) {
  const Value& x = call.x[0];
  const TensorInfo info = describe(call.record, x.shape, call.record.integers("strides"));
  check(keeps_apart(x.shape, info.strides), "output {}: strides {} make the elements of shape {} overlap", info.name,
        info.strides, x.shape);
  const int segment = call.record.is_set("backward") ? 1 : 0;
  call.lowered.graph.output(info.name, retype(x.tensor, parse_dtype(info.dtype)), segment,
                            permute(info.strides, x.order));
  call.lowered.outputs.push_back(info);
  return {};
}

Value lower_update(const Call& call) {
  const Value& state = call.x[0];
  check(call.x[1].shape == state.shape, "update: expected shape {}, got {}", state.shape, call.x[1].shape);
  call.lowered.graph.update(state.tensor, arrange(call.x[1], state.order));
  return {};
}

Value lower_fleeting(const Call& call) {
  const auto mark = [&](std::string_view key, const std::vector<TensorInfo>& tensors) {
    for (const int64_t position : call.record.integers(key)) {
      check(0 <= position && position < length(tensors), "fleeting: {} is none of the {} so far", position, key);
      call.lowered.graph.mark_fleeting(tensors[position].name);
    }
  };
  mark("inputs", call.lowered.inputs);
  mark("outputs", call.lowered.outputs);
  return {};
}

Value lower_rewrite(const Call& call) {
  call.lowered.rewrites[call.record.text("name")] = call.record.flag("on");
  return {};
}

}  // namespace spotweld::api
