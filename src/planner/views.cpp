#include "planner/views.hpp"

namespace spotweld {
namespace {

/// The same layout by the axes of a gather's source, if the gather is a transpose.
std::optional<Strides> untranspose(const Node& gather, const Shape& extents, const Strides& strides) {
  if (elements(gather.shape) != elements(extents) || adds_zeros(gather, extents)) return {};
  const IndexMap identity = identity_map(length(gather.shape));
  Strides result(extents.size());
  std::vector<bool> taken(identity.size());
  for (int axis = 0; axis < length(extents); ++axis) {
    if (extents[axis] == 1) continue;
    const auto to = std::ranges::find(identity, gather.as<IndexMap>()[axis]) - identity.begin();
    if (to == length(identity) || taken[to] || gather.shape[to] != extents[axis]) return {};
    taken[to] = true;
    result[axis] = strides[to];
  }
  return result;
}

}  // namespace

Access compose(const Access& source, const Shape& extents, const Node& gather) {
  Access access{.buffer = source.buffer, .offset = source.offset, .strides = Strides(gather.shape.size())};
  for (int axis = 0; axis < length(extents); ++axis) {
    Coordinate coordinate = gather.as<IndexMap>()[axis];
    for (int i = 0; i < length(gather.shape); ++i) {
      if (gather.shape[i] == 1) coordinate.steps[i] = 0;
    }
    if (!coordinate.always_inside(gather.shape, extents[axis])) {
      access.guards.push_back({coordinate, extents[axis], source.strides[axis]});
      continue;
    }
    access.offset += coordinate.offset * source.strides[axis];
    for (int i = 0; i < length(gather.shape); ++i) access.strides[i] += coordinate.steps[i] * source.strides[axis];
  }
  return access;
}

bool adds_zeros(const Node& view, const Shape& extents) {
  for (int axis = 0; view.op == Op::Gather && axis < length(extents); ++axis) {
    if (!view.as<IndexMap>()[axis].always_inside(view.shape, extents[axis])) return true;
  }
  return false;
}

Origin see_through(const Graph& graph, const Output& output) {
  constexpr int kMaxViews = 8;  // Keeps the time linear, should every view of a long chain be an output.
  Origin origin{output.value, output.strides};
  std::optional<Origin> untransposed;
  for (int i = 0; i < kMaxViews && is_view(graph[origin.value].op); ++i) {
    const Node& view = graph[origin.value];
    const Shape& extents = graph[view.args[0]].shape;
    const auto strides = view.op == Op::Reshape ? reshape_strides(view.shape, origin.strides, extents)
                                                : untranspose(view, extents, origin.strides);
    if (!strides) break;
    if (view.op == Op::Gather && !untransposed) untransposed = origin;
    origin = {view.args[0], *strides};
  }
  // A mere copy had better scatter its reads than its writes. An update must write each element where it read it.
  const Op op = graph[origin.value].op;
  if (untransposed && (op == Op::Input || is_view(op) || output.updates >= 0)) origin = *untransposed;
  if (origin.strides == dense_strides(graph[origin.value].shape)) origin.strides.clear();
  return origin;
}

}  // namespace spotweld
