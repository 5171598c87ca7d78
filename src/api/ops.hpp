// The table of ops, for `Graph` and `fuse` alike. Each entry turns a record into nodes of the core's graph.
#pragma once

#include "api/record.hpp"
#include "api/value.hpp"
#include "spotweld/plan.hpp"

namespace spotweld::api {

/// How an input lies in memory. Its strides are canonical.
struct Layout {
  Strides strides;
  bool aligned = true;

  auto operator<=>(const Layout&) const = default;
};

/// What the ops build.
struct Lowered {
  core::Graph graph;  ///< Without a limit: that is on records, and one may take several nodes.
  std::vector<TensorInfo> inputs;
  std::vector<TensorInfo> outputs;
  std::vector<Layout> layouts;  ///< Of the input tensors. Those that are here beforehand replace the declared ones.
  std::map<std::string, bool> rewrites;
};

struct Call {
  const Record& record;
  std::span<const Value> x;
  Lowered& lowered;
  Preference wanted = nullptr;  ///< By the result's first user that has one.
};

struct OpEntry {
  std::string_view name;
  int operands = 0;  ///< If negative, at least so many.
  Value (*lower)(const Call&) = nullptr;
  Preference prefers = nullptr;
  std::vector<std::string_view> attributes;  ///< A record has all of these,
  std::vector<std::string_view> options;     ///< and may have these, which files of version 1 lack.
  int version = 1;                           ///< Of the first file format that has the op.
};

const OpEntry& find_op(std::string_view name);
/// For each record, what its users want of it. Pointwise ops pass that on to their operands.
std::vector<Preference> preferences(std::span<const Record> records);

/// Of a tensor's elements, and of the distance between two of them. It leaves byte counts and their sums room.
constexpr int64_t kMaxElements = int64_t{1} << 50;

/// A negative axis counts from the end.
int read_axis(std::string_view op, int64_t axis, const Shape& shape);
Order read_axes(const Record& record, const Shape& shape);
/// A record's "shape", within the core's limits.
const Shape& read_shape(const Record& record);
/// Its option "dtype".
std::optional<DType> read_dtype(const Record& record);

// io_ops.cpp

Value lower_input(const Call& call);
Value lower_scalar(const Call& call);
Value lower_constant(const Call& call);
Value lower_output(const Call& call);
Value lower_update(const Call& call);
Value lower_fleeting(const Call& call);
Value lower_rewrite(const Call& call);

// pointwise_ops.cpp

/// The core has an op of the same name.
Value lower_pointwise(const Call& call);
Value lower_clamp_backward(const Call& call);
Value lower_cast(const Call& call);
Value lower_calibrated(const Call& call);
Value lower_index(const Call& call);

// reduction_ops.cpp

Value lower_reduction(const Call& call, Reduce kind);
Value lower_gradient(const Call& call);

// norm_ops.cpp

Value lower_batch_norm(const Call& call);
Value lower_batch_mean(const Call& call);
Value lower_batch_variance(const Call& call);
Value lower_frozen_norm(const Call& call);
Value lower_sync_norm(const Call& call);
Value lower_sync_statistic(const Call& call);
Value lower_group_norm(const Call& call);
Value lower_group_statistic(const Call& call);
Value lower_layer_norm(const Call& call);
Value lower_rms_norm(const Call& call);

// softmax_ops.cpp

Value lower_softmax(const Call& call);
Value lower_attention(const Call& call);

// shape_ops.cpp

Value lower_reshape(const Call& call);
Value lower_transpose(const Call& call);
Value lower_expand(const Call& call);
Value lower_slice(const Call& call);
Value lower_concat(const Call& call);
Value lower_pad(const Call& call);

// window_ops.cpp

Value lower_matmul(const Call& call);
Value lower_linear(const Call& call);
Value lower_conv(const Call& call);
Value lower_dgrad(const Call& call);
Value lower_wgrad(const Call& call);
Value lower_max_pool(const Call& call);
Value lower_max_pool_index(const Call& call);
Value lower_max_pool_backward(const Call& call);
Value lower_avg_pool(const Call& call);
Value lower_avg_pool_backward(const Call& call);
Value lower_upsample(const Call& call);
Value lower_interpolate(const Call& call);

}  // namespace spotweld::api
