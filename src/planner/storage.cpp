// How values are stored and read back. Views move no data: they are read, and written, through.
#include "planner/placer.hpp"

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
    const int to = position_of(identity, gather.as<IndexMap>()[axis]);
    if (to == length(identity) || taken[to] || gather.shape[to] != extents[axis]) return {};
    taken[to] = true;
    result[axis] = strides[to];
  }
  return result;
}

/// The access to a gather, from the unguarded one to its source of shape `extents`.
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

}  // namespace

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

Access Placer::view(NodeId id) {
  if (states_[id].view) return *states_[id].view;
  const Node& node = graph_[id];
  if (State& state = states_[id]; state.piece && !state.is_in_piece && !state.lost) {
    state.is_in_piece = true;
    return *(state.view = store_piece(id, *state.piece));
  }
  if (!is_view(node.op)) return store(id);
  const NodeId source = node.args[0];
  Access access = view(source);
  if (node.op == Op::Reshape) {
    const auto strides =
        access.guards.empty() ? reshape_strides(graph_[source].shape, access.strides, node.shape) : std::nullopt;
    if (!strides) access = store(source);
    access.strides = strides.value_or(dense_strides(node.shape));
  } else {
    access = compose(access.guards.empty() ? access : store(source), graph_[source].shape, node);
  }
  states_[id].view = access;
  return access;
}

Access Placer::store(NodeId id) {
  const Node& node = graph_[id];
  const int fusion = keeper(id) >= 0 ? keeper(id) : place(id);
  const int writer = states_[id].lost ? -1 : fusion;  // That fusion may be newer than those of backward.
  const Access access{.buffer = add_buffer(node.shape, node.dtype, writer), .strides = dense_strides(node.shape)};
  fusions_[fusion].stores.push_back({id, access.buffer});
  precision_.mark_stored(id);
  states_[id].view = access;
  return access;
}

Operand Placer::operand(NodeId id, const Shape& shape, Spacing spacing) {
  const Node& node = graph_[id];
  Access access = view(id);
  const auto is_aligned = [&](int64_t count) { return count * size_of(node.dtype) % target_.operand_alignment == 0; };
  bool in_rows = spacing != Spacing::Dense && access.guards.empty() && access.strides.back() == 1 &&
                 (spacing == Spacing::Any || row_pitch(access, node.shape));
  for (int axis = 0; in_rows && axis < length(node.shape) - 1; ++axis) {
    in_rows = is_aligned(access.strides[axis]) && (access.strides[axis] > 0 || node.shape[axis] == 1);
  }
  if (!plan_.buffers[access.buffer].aligned || !is_aligned(access.offset) ||
      !(in_rows || is_dense(access, node.shape))) {
    access = store(id);
  }
  access.strides = reshape_strides(node.shape, access.strides, shape).value_or(Strides{});
  return {shape, access};
}

Operand Placer::image(NodeId id, const Window& window, Spacing spacing) {
  const Shape& shape = graph_[id].shape;
  return window.empty() ? operand(id, {1, 1, rows(shape), channels(shape)}, Spacing::Even)
                        : operand(id, shape, spacing);
}

Core Placer::make_core(NodeId id) {
  const Node& node = graph_[id];
  if (node.op == Op::Conv) {
    Convolution convolution;
    for (const Term& term : node.as<std::vector<Term>>()) {
      const NodeId x = node.args[2 * convolution.products.size()];
      const NodeId w = node.args[2 * convolution.products.size() + 1];
      const Shape filter{graph_[w].shape[0], 1, taps(term.window), channels(graph_[w].shape)};
      convolution.products.push_back({term, image(x, term.window), operand(w, filter)});
    }
    return convolution;
  }
  const NodeId x = node.args[0];
  if (node.op == Op::Wgrad) {
    const Term& term = node.term();
    return WeightGradient{image(x, term.window),
                          image(node.args[1], term.window, Spacing::Even),
                          term.window,
                          term.groups,
                          -1,
                          term.tf32};
  }
  if (node.op == Op::Resample) {
    const Spacing spacing = node.shape.size() == 5 ? Spacing::Even : Spacing::Any;  // Two of a volume's axes merge.
    return Resampling{node.as<Resample>(), operand(x, as_planes(graph_[x].shape), spacing)};
  }
  const auto& window = node.as<Window>();
  if (is_pooling(node.op)) return Pooling{node.op == Op::MaxPool, window, graph_[x].shape};
  PoolingGradient gradient{window, operand(x, graph_[x].shape)};
  if (node.op == Op::MaxPoolGrad) gradient.argmax = operand(node.args[1], graph_[x].shape);
  return gradient;
}

BufferId Placer::add_buffer(const Shape& shape, DType dtype, int writer, bool partial) {
  plan_.buffers.push_back(
      {.shape = shape, .dtype = dtype, .partial = partial, .bytes = elements(shape) * size_of(dtype)});
  writers_.push_back(writer);
  return length(writers_) - 1;
}

}  // namespace spotweld
