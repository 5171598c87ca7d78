// Nodes are visited in order. Pointwise ops and cores stay unplaced until a *root* needs them: an output, a
// reduction, or a value that is read other than element for element. The root then pulls its *cone*, all that is
// still unplaced behind it, into one group. So a convolution takes the longest epilogue it can, and an op that only
// depends on stored values is computed wherever it is used.
#include "planner/partition.hpp"

#include <set>
#include <utility>

#include "planner/group.hpp"

namespace spotweld {
namespace {

/// Bounds a kernel's registers and arguments, and with them the time to plan and compile it.
constexpr int kMaxCone = 40;
constexpr int kMaxGroup = 80;

bool is_leaf(const Node& node) { return node.op == Op::Input || node.op == Op::Constant || is_view(node.op); }
bool is_pooling(Op op) { return op == Op::MaxPool || op == Op::SumPool; }
bool is_pooling_gradient(Op op) { return op == Op::MaxPoolGrad || op == Op::SumPoolGrad; }

int64_t stored_bits(const Node& node) { return node.dtype == DType::Bool ? 1 : 8 * size_of(node.dtype); }

struct Cone {
  std::vector<NodeId> inner;  ///< Pointwise.
  std::vector<NodeId> cores;
  std::vector<NodeId> edge;  ///< Where the cone ends.
};

class Partitioner {
 public:
  explicit Partitioner(const Graph& graph) : graph_(graph), states_(graph.size()), stored_(graph.size()) {
    for (const NodeId id : graph.inputs()) {
      const auto& info = graph[id].as<InputInfo>();
      states_[id].view = Access{.buffer = add_external(info.name, graph[id], info.aligned), .strides = info.strides};
    }
    plan_.inputs = length(plan_.buffers);
    for (const Output& output : graph.outputs()) {
      NodeId value = output.value;
      if (graph[value].op == Op::Reshape) value = graph[value].args[0];
      const bool in_place = output.updates >= 0;
      const BufferId buffer = in_place ? view(output.updates).buffer : add_external(output.name, graph[output.value]);
      states_[value].outputs.push_back({buffer, output.segment, in_place});
      plan_.segments.resize(std::max(length(plan_.segments), output.segment + 1));
    }
    plan_.externals = length(plan_.buffers);
  }

  Plan run() && {
    for (segment_ = 0; segment_ < length(plan_.segments); ++segment_) {
      for (const NodeId id : needed()) {
        if (!std::exchange(states_[id].visited, true)) visit(id);
        for (const Destination& output : states_[id].outputs) {
          if (output.segment == segment_) write(id, output);
        }
      }
    }
    for (const Group& group : groups_) plan_.segments[group.segment].steps.push_back({emit(graph_, group, stored_)});
    return std::move(plan_);
  }

 private:
  struct Destination {
    BufferId buffer = -1;
    int segment = 0;
    bool in_place = false;
  };

  struct State {
    bool visited = false;
    int cone_size = 0;
    int home = -1;  ///< The first group that computes the node.
    int last_reader = -1;  ///< The last group that has it, element for element.
    std::optional<Access> view;  ///< Where it is in memory.
    std::vector<Destination> outputs;
  };

  /// The nodes that the current segment's outputs depend on, in order.
  [[nodiscard]] std::vector<NodeId> needed() const {
    std::vector<bool> marked(graph_.size());
    std::vector<NodeId> ids;
    for (NodeId id = graph_.size() - 1; id >= 0; --id) {
      const auto is_due = [&](const Destination& output) { return output.segment == segment_; };
      if (!marked[id] && std::ranges::none_of(states_[id].outputs, is_due)) continue;
      for (const NodeId arg : graph_[id].args) marked[arg] = true;
      ids.push_back(id);
    }
    std::ranges::reverse(ids);
    return ids;
  }

  void visit(NodeId id) {
    const Node& node = graph_[id];
    if (is_pointwise(node.op)) {
      visit_pointwise(id);
    } else if (is_view(node.op)) {
      view(id);
    } else if (node.op == Op::Sum || node.op == Op::Moments) {
      visit_reduction(id);
    } else if (node.op == Op::Second) {
      visit_second(id);
    } else if (node.op == Op::Wgrad) {
      const int group = add_core_group(id);
      const BufferId result = add_buffer(node.shape, node.dtype, group, true);
      std::get<WeightGradient>(groups_[group].core).result = result;
      finish(group, id, result);
    } else if (is_pooling(node.op)) {
      // A prologue runs at every tap, so it is only for what no other kernel could have finished.
      const Cone behind = cone(node.args[0]);
      if (!behind.cores.empty() || host(behind, graph_[node.args[0]].shape, {}) >= 0) view(node.args[0]);
    } else {
      for (const NodeId arg : node.args) view(arg);
    }
  }

  void visit_pointwise(NodeId id) {
    int& size = states_[id].cone_size;
    for (const NodeId arg : graph_[id].args) {
      if (graph_[arg].op != Op::Constant && graph_[arg].shape != graph_[id].shape) view(arg);
      size += states_[arg].home < 0 ? std::max(1, states_[arg].cone_size) : 1;
    }
    if (size > kMaxCone) view(id);
  }

  void visit_reduction(NodeId id) {
    const Node& node = graph_[id];
    const int group = place(node.args[0], node.as<AxisRange>());
    Shape shape = node.shape;
    if (node.op == Op::Moments) shape.insert(shape.begin(), 2);
    const BufferId buffer = add_buffer(shape, node.dtype, group, true);
    groups_[group].reduced = node.as<AxisRange>();
    groups_[group].reductions.emplace_back(id, buffer);
    finish(group, id, buffer);
  }

  void visit_second(NodeId id) {
    const NodeId first = graph_[id].args[0];
    if (states_[first].home < 0) place(first);
    Body& body = groups_[states_[id].home = states_[first].home].body;
    if (graph_[first].op == Op::Moments) {
      (body.loads[id] = body.loads.at(first)).offset = elements(graph_[id].shape);
    } else {
      body.computed.insert(id);
    }
  }

  /// All partial results of a group are read by one other, where the arithmetic on them then gathers.
  void finish(int group, NodeId id, BufferId partial) {
    if (groups_[group].finisher < 0) groups_[group].finisher = add_group(graph_[id]);
    states_[id].home = groups_[group].finisher;
    groups_[states_[id].home].body.loads[id] = {.buffer = partial, .strides = dense_strides(graph_[id].shape)};
  }

  void write(NodeId id, const Destination& output) {
    const int group = place(id);
    groups_[group].stores.emplace_back(id, output.buffer);
    stored_[id] = true;
    if (output.in_place || states_[id].view || states_[id].home != group) return;
    writers_[output.buffer] = group;
    states_[id].view = Access{.buffer = output.buffer, .strides = dense_strides(graph_[id].shape)};
  }

  // Memory.

  /// How to read a node from memory. Stores what that takes.
  Access view(NodeId id) {
    if (states_[id].view) return *states_[id].view;
    const Node& node = graph_[id];
    if (!is_view(node.op)) return store(id);
    const NodeId source = node.args[0];
    Access access = view(source);
    if (node.op == Op::Reshape) {
      access = is_dense(access, graph_[source].shape) ? access : store(source);
      access.strides = dense_strides(node.shape);
    } else {
      access = compose(access.guards.empty() ? access : store(source), graph_[source].shape, node);
    }
    states_[id].view = access;
    return access;
  }

  static Access compose(const Access& source, const Shape& extents, const Node& gather) {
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

  /// Writes a node to a new dense buffer.
  Access store(NodeId id) {
    const Node& node = graph_[id];
    const int group = states_[id].home >= 0 ? states_[id].home : place(id);
    const Access access{.buffer = add_buffer(node.shape, node.dtype, group), .strides = dense_strides(node.shape)};
    groups_[group].stores.emplace_back(id, access.buffer);
    stored_[id] = true;
    states_[id].view = access;
    return access;
  }

  /// A core's operand, copied if TMA could not read it where it is. Only a windowed image may have gaps or overlaps.
  Operand operand(NodeId id, const Shape& shape, bool may_be_strided = false) {
    const Node& node = graph_[id];
    Access access = view(id);
    const auto is_aligned = [&](int64_t count) { return count * size_of(node.dtype) % 16 == 0; };
    bool in_rows = may_be_strided && access.guards.empty() && access.strides.back() == 1;
    for (int axis = 0; in_rows && axis < 3; ++axis) {
      in_rows = is_aligned(access.strides[axis]) && (access.strides[axis] > 0 || shape[axis] == 1);
    }
    if (!plan_.buffers[access.buffer].aligned || !is_aligned(access.offset) ||
        !(in_rows || is_dense(access, node.shape))) {
      access = store(id);
    }
    if (!may_be_strided) access.strides = dense_strides(shape);
    return {shape, access};
  }

  Operand image(NodeId id, const Window& window, bool may_be_strided = true) {
    const Shape& shape = graph_[id].shape;
    return window == Window{} ? operand(id, {1, 1, rows(shape), channels(shape)}) : operand(id, shape, may_be_strided);
  }

  Core make_core(NodeId id) {
    const Node& node = graph_[id];
    if (node.op == Op::Conv) {
      Convolution convolution;
      for (const Term& term : node.as<std::vector<Term>>()) {
        const NodeId x = node.args[2 * convolution.products.size()];
        const NodeId w = node.args[2 * convolution.products.size() + 1];
        const Shape filter{graph_[w].shape[0], term.window[0].size, term.window[1].size, channels(graph_[w].shape)};
        convolution.products.push_back({term, image(x, term.window), operand(w, filter)});
      }
      return convolution;
    }
    const auto& window = node.as<Window>();
    const NodeId x = node.args[0];
    if (node.op == Op::Wgrad) return WeightGradient{image(x, window), image(node.args[1], window, false), window};
    if (is_pooling(node.op)) return Pooling{node.op == Op::MaxPool, window, graph_[x].shape};
    PoolingGradient gradient{window, operand(x, graph_[x].shape)};
    if (node.op == Op::MaxPoolGrad) gradient.argmax = operand(node.args[1], graph_[x].shape);
    return gradient;
  }

  // Groups.

  template <class Ends>
  Cone walk(NodeId root, Ends ends) {
    Cone cone;
    std::set<NodeId> seen{root};
    for (std::vector<NodeId> open{root}; !open.empty();) {
      const NodeId id = open.back();
      const Node& node = graph_[id];
      open.pop_back();
      if (is_leaf(node) || node.shape != graph_[root].shape || ends(id)) {
        cone.edge.push_back(id);
      } else if (!is_pointwise(node.op)) {
        cone.cores.push_back(id);
      } else {
        cone.inner.push_back(id);
        std::ranges::copy_if(node.args, std::back_inserter(open), [&](NodeId arg) { return seen.insert(arg).second; });
      }
    }
    return cone;
  }

  Cone cone(NodeId root) {
    return walk(root, [&](NodeId id) { return states_[id].home >= 0 || hoist(id); });
  }

  /// Moves a test of a forward value, such as a ReLU's, to where that value is made: it is then saved as one bit.
  bool hoist(NodeId id) {
    const Node& node = graph_[id];
    if (node.op != Op::LessEqual || graph_[node.args[1]].op != Op::Constant) return false;
    const int home = states_[node.args[0]].home;
    if (home < 0 || groups_[home].segment == segment_ || groups_[home].shape != node.shape) return false;
    groups_[home].body.computed.insert({id, node.args[1]});
    states_[id].home = home;
    return true;
  }

  /// The group that can take a cone without a core: the last that has one of its values at hand, provided that all
  /// else it needs is ready by then. Otherwise -1.
  int host(const Cone& cone, const Shape& shape, std::optional<AxisRange> reduced) {
    int last = -1;
    for (const NodeId id : cone.edge) {
      if (graph_[id].shape == shape) last = std::max({last, states_[id].home, states_[id].last_reader});
    }
    if (last < 0 || !cone.cores.empty()) return -1;
    const Group& group = groups_[last];
    if (group.segment != segment_ || length(group.body.computed) + length(group.body.loads) > kMaxGroup) return -1;
    if (reduced && (group.reduced.value_or(*reduced) != *reduced || (group.core_node >= 0 && !by_channel(*reduced, shape)))) {
      return -1;
    }
    const auto is_ready = [&](NodeId id) {
      if (graph_[id].op == Op::Constant || (graph_[id].shape == shape && group.body.has(id))) return true;
      return (states_[id].view ? writers_[states_[id].view->buffer] : states_[id].home) < last;
    };
    return std::ranges::all_of(cone.edge, is_ready) ? last : -1;
  }

  static bool by_channel(AxisRange reduced, const Shape& shape) { return reduced == AxisRange{0, length(shape) - 1}; }

  /// Returns a group that has the root's value, and that can reduce it over `reduced`.
  int place(NodeId root, std::optional<AxisRange> reduced = {}) {
    const Node& node = graph_[root];
    Cone behind = cone(root);
    if (!behind.cores.empty() && reduced && !by_channel(*reduced, node.shape)) {
      view(root);
      behind = cone(root);
    }
    while (behind.cores.size() > 1) {
      view(std::ranges::min(behind.cores));
      behind = cone(root);
    }
    int group = host(behind, node.shape, reduced);
    if (group < 0) group = behind.cores.empty() ? add_group(node) : add_core_group(behind.cores[0]);

    for (const NodeId id : behind.inner) {
      groups_[group].body.computed.insert(id);
      states_[id].home = group;
    }
    // What is in memory comes first, since recomputing the rest may get by with the same loads.
    std::ranges::stable_partition(behind.edge, [&](NodeId id) { return states_[id].view.has_value(); });
    for (const NodeId id : behind.edge) {
      if (!groups_[group].body.has(id) && !recompute(id, group, reduced)) load(id, groups_[group].body);
      if (graph_[id].shape == node.shape && graph_[id].op != Op::Constant) {
        states_[id].last_reader = std::max(states_[id].last_reader, group);
      }
    }
    return group;
  }

  void load(NodeId id, Body& body) {
    if (graph_[id].op == Op::Constant) {
      body.computed.insert(id);
    } else if (!body.has(id)) {
      body.loads[id] = view(id);
    }
  }

  /// Computes another group's value again, if that moves fewer bytes than storing and loading it.
  bool recompute(NodeId root, int index, std::optional<AxisRange> reduced) {
    Group& group = groups_[index];
    const Node& node = graph_[root];
    if (is_leaf(node) || states_[root].view || groups_[states_[root].home].segment != segment_) return false;
    // Stop at an earlier segment's values too: they are saved anyway.
    const Cone behind = walk(root, [&](NodeId id) {
      const State& state = states_[id];
      return state.view || group.body.has(id) || (state.home >= 0 && groups_[state.home].segment != segment_);
    });
    std::vector<NodeId> sources = behind.edge;
    if (!behind.cores.empty()) {
      const Node& core = graph_[behind.cores[0]];
      const bool has_room = group.core_node < 0 && group.stores.empty() && group.reductions.empty() &&
                            index == length(groups_) - 1 && (!reduced || by_channel(*reduced, node.shape));
      const auto is_partial = [&](const auto& load) { return plan_.buffers[load.second.buffer].partial; };
      if (behind.cores.size() > 1 || !is_pooling_gradient(core.op) || !has_room) return false;
      if (std::ranges::any_of(group.body.loads, is_partial)) return false;
      sources.insert(sources.end(), core.args.begin(), core.args.end());
    }
    int64_t bits = 0;
    for (const NodeId id : sources) {
      if (graph_[id].op == Op::Constant || group.body.has(id)) continue;
      if (!states_[id].view || writers_[states_[id].view->buffer] >= index) return false;
      bits += elements(plan_.buffers[states_[id].view->buffer].shape) * stored_bits(graph_[id]);
    }
    if (bits >= 2 * elements(node.shape) * stored_bits(node) || length(behind.inner) > kMaxCone) return false;

    group.body.computed.insert(behind.inner.begin(), behind.inner.end());
    for (const NodeId id : behind.edge) load(id, group.body);
    if (!behind.cores.empty()) attach_core(group, behind.cores[0], make_core(behind.cores[0]));
    return true;
  }

  /// The operands' kernels must exist first: groups run in the order of their making.
  int add_core_group(NodeId id) {
    const Node& node = graph_[id];
    Body prologue;
    if (is_pooling(node.op)) {
      const Cone behind = cone(node.args[0]);
      prologue.computed.insert(behind.inner.begin(), behind.inner.end());
      for (const NodeId edge : behind.edge) load(edge, prologue);
    }
    Core core = make_core(id);
    states_[id].home = add_group(node);
    groups_.back().prologue = std::move(prologue);
    attach_core(groups_.back(), id, std::move(core));
    return states_[id].home;
  }

  static void attach_core(Group& group, NodeId id, Core core) {
    group.core = std::move(core);
    group.core_node = id;
    group.body.computed.insert(id);
  }

  int add_group(const Node& root) {
    groups_.push_back({.shape = root.shape, .segment = segment_, .label = root.label});
    return length(groups_) - 1;
  }

  BufferId add_buffer(const Shape& shape, DType dtype, int writer, bool partial = false) {
    plan_.buffers.push_back(
        {.shape = shape, .dtype = dtype, .partial = partial, .bytes = elements(shape) * size_of(dtype)});
    writers_.push_back(writer);
    return length(writers_) - 1;
  }

  BufferId add_external(const std::string& name, const Node& node, bool aligned = true) {
    const BufferId id = add_buffer(node.shape, node.dtype, -1);
    Buffer& buffer = plan_.buffers[id];
    buffer.name = name;
    buffer.place = Place::External;
    buffer.aligned = aligned;
    return id;
  }

  const Graph& graph_;
  std::vector<State> states_;
  std::vector<bool> stored_;
  std::deque<Group> groups_;
  std::vector<int> writers_;  ///< For each buffer, its group; -1 for an input.
  Plan plan_;
  int segment_ = 0;
};

}  // namespace

Plan partition(const Graph& graph) { return Partitioner(graph).run(); }

}  // namespace spotweld
