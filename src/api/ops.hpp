// The table of public ops. Each entry turns a record into nodes of the core's graph.
#pragma once

#include <limits>

#include "api/record.hpp"
#include "api/value.hpp"
#include "spotweld/plan.hpp"

namespace spotweld::api {

/// How an input lies in memory. An axis of size 1 has stride 0, so that equal layouts compare equal.
struct Layout {
  Strides strides;
  bool aligned = true;

  auto operator<=>(const Layout&) const = default;
};

Layout make_layout(const Shape& shape, Strides strides, bool aligned);

/// What the ops build.
struct Lowered {
  core::Graph graph{std::numeric_limits<int>::max()};  // The limit is on records, and one may take several nodes.
  std::vector<TensorInfo> inputs;
  std::vector<TensorInfo> outputs;
  std::vector<Layout> layouts;  ///< Of the input tensors. Those that are here beforehand replace the declared ones.
};

struct Call {
  const Record& record;
  std::span<const Value> x;
  Lowered& lowered;
};

struct OpEntry {
  std::string_view name;
  int operands = 0;
  Value (*lower)(const Call&) = nullptr;
  std::vector<std::string_view> attributes;  ///< A record has exactly these.
};

const OpEntry& find_op(std::string_view name);

/// A record's "shape", within the core's limits.
const Shape& read_shape(const Record& record);

// window_ops.cpp

Value lower_matmul(const Call& call);
Value lower_conv(const Call& call);
Value lower_dgrad(const Call& call);
Value lower_wgrad(const Call& call);
Value lower_max_pool(const Call& call);
Value lower_max_pool_index(const Call& call);
Value lower_max_pool_backward(const Call& call);
Value lower_avg_pool(const Call& call);
Value lower_avg_pool_backward(const Call& call);

}  // namespace spotweld::api
