// Nodes are visited in order. Pointwise ops and cores stay unplaced until a *root* needs them: an output, a
// reduction, or a value that is read other than element for element. The root then pulls its *cone*, all that is
// still unplaced behind it, into one fusion. So a convolution takes the longest epilogue it can, and an op that only
// depends on stored values is computed wherever it is used. A *free* value, a short expression of constants, scalars
// and indices, has no place at all: every kernel that uses it computes it.
#include "planner/passes.hpp"

#include <set>
#include <utility>

#include "planner/fusion.hpp"
#include "planner/views.hpp"

namespace spotweld {
namespace {

/// Bounds a kernel's registers and arguments, and with them the time to plan and compile it.
constexpr int kMaxCone = 40;
constexpr int kMaxFusion = 80;
constexpr int kMaxFree = 24;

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
  Partitioner(const Graph& graph, const TargetInfo& target)
      : graph_(graph), target_(target), states_(graph.size()), precision_(graph) {
    for (const NodeId id : graph.inputs()) {
      const auto& info = graph[id].as<InputInfo>();
      const BufferId buffer = add_external(info.name, graph[id], info.strides, info.aligned);
      states_[id].view = Access{.buffer = buffer, .strides = info.strides};
      states_[id].is_leaf = true;
    }
    plan_.inputs = length(plan_.buffers);
    for (const Output& output : graph.outputs()) {
      const auto [value, strides] = see_through(graph, output);
      const bool in_place = output.updates >= 0;
      const BufferId buffer =
          in_place ? view(output.updates).buffer : add_external(output.name, graph[output.value], output.strides);
      states_[value].outputs.push_back({buffer, strides, output.segment, in_place});
      plan_.segments.resize(std::max(length(plan_.segments), output.segment + 1));
    }
    plan_.externals = length(plan_.buffers);
    for (const NodeId id : graph.scalars()) plan_.scalars.push_back({graph[id].as<std::string>(), graph[id].dtype});
  }

  KernelPlan run() && {
    for (segment_ = 0; segment_ < length(plan_.segments); ++segment_) place_segment();
    for (const Fusion& fusion : fusions_) {
      Kernel kernel = emit(graph_, fusion, precision_);
      for (const BufferId id : writes(kernel)) {
        Buffer& buffer = plan_.buffers[id];
        if (!buffer.partial) continue;
        buffer.dtype = kernel.real;
        buffer.bytes = elements(buffer.shape) * size_of(kernel.real);
      }
      plan_.segments[fusion.segment].steps.emplace_back().kernels.push_back(std::move(kernel));
    }
    return std::move(plan_);
  }

 private:
  struct Destination {
    BufferId buffer = -1;
    Strides strides;  ///< Empty if dense.
    int segment = 0;
    bool in_place = false;
  };

  struct State {
    bool visited = false;
    bool is_leaf = false;  ///< Cones end here: it is free, or can only be read from memory.
    bool is_free = false;
    bool is_uniform = false;  ///< Free, and the same for every element.
    int cone_size = 0;
    int home = -1;               ///< The first fusion that computes the node.
    int last_reader = -1;        ///< The last fusion that has it, element for element.
    std::optional<Access> view;  ///< Where it is in memory.
    std::optional<Access> lost;  ///< Where it was in forward, if backward may not read it there.
    int forward_reader = -1;     ///< The last fusion of forward that has such a value.
    std::vector<Destination> outputs;
  };

  void place_segment() {
    std::vector<std::pair<NodeId, Destination>> waiting;
    const std::vector<NodeId> ids = needed();
    if (segment_ > 0) forget_fleeting_memory();
    forget_cheap_values(ids);
    for (const NodeId id : ids) {
      if (!std::exchange(states_[id].visited, true)) visit(id);
      for (const Destination& output : states_[id].outputs) {
        if (output.segment != segment_) continue;
        if (!output.in_place && is_lone_vector(id)) {
          waiting.emplace_back(id, output);
        } else {
          write(id, output);
        }
      }
    }
    for (const auto& [id, output] : waiting) write(id, output);
  }

  void forget_fleeting_memory() {
    for (State& state : states_) {
      if (!state.view || !graph_.fleeting().contains(plan_.buffers[state.view->buffer].name)) continue;
      state.lost = std::exchange(state.view, std::nullopt);
      state.forward_reader = state.last_reader;
    }
  }

  /// The fusion that has a value for backward to save, or -1. Forward gets a kernel for a lost one if it has none.
  int keeper(NodeId id) {
    State& state = states_[id];
    if (state.home >= 0 || !state.lost) return state.home;
    if (state.forward_reader < 0 || is_full(fusions_[state.forward_reader])) {
      state.forward_reader = add_fusion(graph_[id]);
      fusions_.back().segment = 0;
      fusions_.back().body.loads[id] = *state.lost;
    }
    return state.forward_reader;
  }

  /// An earlier segment's value that is one op away from a tensor which this one reads anyway, such as a norm's result,
  /// is computed again instead of saved.
  void forget_cheap_values(const std::vector<NodeId>& ids) {
    std::set<NodeId> earlier;
    for (const NodeId id : ids) {
      if (states_[id].visited) continue;
      std::ranges::copy_if(graph_[id].args, std::inserter(earlier, earlier.end()),
                           [&](NodeId arg) { return states_[arg].visited; });
    }
    for (const NodeId id : earlier) {
      const Node& node = graph_[id];
      const auto is_at_hand = [&](NodeId arg) {
        const auto& view = states_[arg].view;
        // The caller may overwrite an external buffer that this segment would not otherwise read.
        const bool is_own_vector = view && view->buffer >= plan_.externals && graph_[arg].shape != node.shape;
        return states_[arg].is_free || is_own_vector || (view && earlier.contains(arg));
      };
      const bool is_cheap = is_pointwise(node.op) && rows(node.shape) > 1 && std::ranges::all_of(node.args, is_at_hand);
      if (is_cheap && !states_[id].view) states_[id].home = -1;
    }
  }

  /// Such an output waits, since the kernel that finishes a reduction may compute it anyway, and would then read it.
  bool is_lone_vector(NodeId id) {
    if (rows(graph_[id].shape) > 1) return false;
    const Cone behind = cone(id);
    return behind.cores.empty() && host(behind, graph_[id].shape, {}) < 0;
  }

  /// The nodes that the current segment's outputs depend on, in order.
  [[nodiscard]] std::vector<NodeId> needed() const {
    std::vector<bool> marked(graph_.size());
    std::vector<NodeId> ids;
    for (NodeId id = graph_.size() - 1; id >= 0; --id) {
      const auto is_due = [&](const Destination& output) { return output.segment == segment_; };
      const bool is_awaited = segment_ == 0 && graph_[id].is_awaited();
      if (!marked[id] && !is_awaited && std::ranges::none_of(states_[id].outputs, is_due)) continue;
      for (const NodeId arg : graph_[id].args) marked[arg] = true;
      ids.push_back(id);
    }
    std::ranges::reverse(ids);
    return ids;
  }

  void visit(NodeId id) {
    const Node& node = graph_[id];
    if (mark_free(id)) return;
    if (is_pointwise(node.op)) {
      visit_pointwise(id);
    } else if (is_view(node.op)) {
      states_[id].is_leaf = true;
      view(id);
    } else if (is_reduction(node.op)) {
      visit_reduction(id);
    } else if (node.op == Op::Second) {
      visit_second(id);
    } else if (node.op == Op::AllGather) {
      visit_all_gather(id);
    } else if (node.op == Op::Wgrad) {
      const int fusion = add_core_fusion(id);
      const BufferId result = add_buffer(node.shape, node.dtype, fusion, true);
      std::get<WeightGradient>(fusions_[fusion].core).result = result;
      finish(fusion, id, result);
    } else if (is_pooling(node.op)) {
      // A prologue runs at every tap, so it is only for what no other kernel could have finished.
      const Cone behind = cone(node.args[0]);
      if (!behind.cores.empty() || host(behind, graph_[node.args[0]].shape, {}) >= 0) view(node.args[0]);
    } else {
      for (const NodeId arg : node.args) view(arg);
    }
  }

  bool mark_free(NodeId id) {
    const Node& node = graph_[id];
    bool is_free = node.op == Op::Constant || node.op == Op::Scalar || node.op == Op::Index || is_pointwise(node.op);
    if (is_view(node.op)) is_free = states_[node.args[0]].is_uniform && !adds_zeros(node, graph_[node.args[0]].shape);
    bool is_uniform = node.op != Op::Index;
    int size = 1;
    for (const NodeId arg : node.args) {
      is_free &= states_[arg].is_free;
      is_uniform &= states_[arg].is_uniform;
      size += states_[arg].cone_size;
    }
    if (!is_free || size > kMaxFree) return false;
    State& state = states_[id];
    state.is_leaf = state.is_free = true;
    state.is_uniform = is_uniform;
    state.cone_size = size;
    return true;
  }

  void visit_pointwise(NodeId id) {
    int& size = states_[id].cone_size;
    for (const NodeId arg : graph_[id].args) {
      if (!states_[arg].is_free && graph_[arg].shape != graph_[id].shape) view(arg);
      size += states_[arg].home < 0 ? std::max(1, states_[arg].cone_size) : 1;
    }
    if (length(graph_[id].args) == 1) ++size;  // Or a chain of such ops would never end a cone.
    if (size > kMaxCone) view(id);
  }

  void visit_reduction(NodeId id) {
    const Node& node = graph_[id];
    const AxisRange axes{node.as<Axes>().front(), node.as<Axes>().back() + 1};
    const int index = place(node.args[0], axes);
    Fusion& fusion = fusions_[index];
    fusion.reduced = axes;
    fusion.direct =
        axes.end == length(fusion.shape) && elements(node.shape) == 1 && elements(fusion.shape) <= kMaxDirect;
    if (fusion.direct) return reduce_directly(id, index);
    Shape shape = node.shape;
    if (node.op == Op::Moments) shape.insert(shape.begin(), 2);
    const BufferId buffer = add_buffer(shape, node.dtype, index, true);
    fusion.reductions.emplace_back(id, buffer);
    finish(index, id, buffer);
  }

  /// No kernel has the result at hand, so it goes straight to its output if it has one.
  void reduce_directly(NodeId id, int fusion) {
    State& state = states_[id];
    const auto suits = [&](const Destination& output) { return output.segment == segment_ && !output.in_place; };
    const auto output = std::ranges::find_if(state.outputs, suits);
    const BufferId buffer =
        output == state.outputs.end() ? add_buffer(graph_[id].shape, graph_[id].dtype, fusion) : output->buffer;
    if (output != state.outputs.end()) state.outputs.erase(output);
    writers_[buffer] = fusion;
    fusions_[fusion].reductions.emplace_back(id, buffer);
    state.view = Access{.buffer = buffer, .strides = dense_strides(graph_[id].shape)};
    state.is_leaf = true;
  }

  void visit_second(NodeId id) {
    const NodeId first = graph_[id].args[0];
    if (states_[first].home < 0) place(first);
    Body& body = fusions_[states_[id].home = states_[first].home].body;
    if (graph_[first].op == Op::Moments) {
      (body.loads[id] = body.loads.at(first)).offset = elements(graph_[id].shape);
    } else {
      body.computed.insert(id);
    }
  }

  /// Placed at once, so collectives run in the order of their nodes on every rank, whatever its sizes.
  void visit_all_gather(NodeId id) {
    const Node& node = graph_[id];
    const Access message = store(node.args[0]);
    const int fusion = add_fusion(node);
    const BufferId result = add_buffer(node.shape, node.dtype, fusion);
    fusions_[fusion].core = AllGather{message, result, node.as<Peers>().tag};
    states_[id].view = Access{.buffer = result, .strides = dense_strides(node.shape)};
    states_[id].is_leaf = true;
  }

  /// All partial results of a fusion are read by one other, where the arithmetic on them then gathers.
  void finish(int fusion, NodeId id, BufferId partial) {
    const auto [finisher, is_new] = fusions_[fusion].finishers.try_emplace(graph_[id].shape);
    if (is_new) finisher->second = add_fusion(graph_[id]);
    states_[id].home = finisher->second;
    fusions_[states_[id].home].body.loads[id] = {.buffer = partial, .strides = dense_strides(graph_[id].shape)};
  }

  void write(NodeId id, const Destination& output) {
    const int fusion = place(id);
    fusions_[fusion].stores.push_back({id, output.buffer, output.strides});
    precision_.mark_stored(id);
    if (output.in_place || !output.strides.empty() || states_[id].view || states_[id].home != fusion) return;
    writers_[output.buffer] = fusion;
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

  /// Writes a node to a new dense buffer.
  Access store(NodeId id) {
    const Node& node = graph_[id];
    const int fusion = keeper(id) >= 0 ? keeper(id) : place(id);
    const int writer = states_[id].lost ? -1 : fusion;  // That fusion may be newer than those of backward.
    const Access access{.buffer = add_buffer(node.shape, node.dtype, writer), .strides = dense_strides(node.shape)};
    fusions_[fusion].stores.push_back({id, access.buffer});
    precision_.mark_stored(id);
    states_[id].view = access;
    return access;
  }

  /// A core's operand, copied if an engine could not read it where it is. Only a windowed image may have gaps or
  /// overlaps.
  Operand operand(NodeId id, const Shape& shape, bool may_be_strided = false) {
    const Node& node = graph_[id];
    Access access = view(id);
    const auto is_aligned = [&](int64_t count) { return count * size_of(node.dtype) % target_.operand_alignment == 0; };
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
    const NodeId x = node.args[0];
    if (node.op == Op::Wgrad) {
      const auto& term = node.as<Term>();
      return WeightGradient{image(x, term.window), image(node.args[1], term.window, false), term.window, term.groups};
    }
    const auto& window = node.as<Window>();
    if (is_pooling(node.op)) return Pooling{node.op == Op::MaxPool, window, graph_[x].shape};
    PoolingGradient gradient{window, operand(x, graph_[x].shape)};
    if (node.op == Op::MaxPoolGrad) gradient.argmax = operand(node.args[1], graph_[x].shape);
    return gradient;
  }

  // Fusions.

  template <class Ends>
  Cone walk(NodeId root, Ends ends) {
    Cone cone;
    std::set<NodeId> seen{root};
    for (std::vector<NodeId> open{root}; !open.empty();) {
      const NodeId id = open.back();
      const Node& node = graph_[id];
      open.pop_back();
      if (states_[id].is_leaf || node.shape != graph_[root].shape || ends(id)) {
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

  /// Moves a test of forward values, such as a ReLU's, to where they are made: it is then saved as one bit.
  bool hoist(NodeId id) {
    const auto is_test = [&](NodeId node) { return graph_[node].dtype == DType::Bool; };
    if (segment_ == 0 || !is_test(id)) return false;
    const Cone behind = walk(id, [&](NodeId node) { return states_[node].home >= 0 || !is_test(node); });
    std::set<int> homes;
    for (const NodeId edge : behind.edge) {
      const State& state = states_[edge];
      const int holder = state.home < 0 && !state.view ? state.forward_reader : state.home;
      if (!state.is_free) homes.insert(graph_[edge].shape == graph_[id].shape ? holder : -1);
    }
    const int home = homes.size() == 1 ? *homes.begin() : -1;
    if (home < 0 || fusions_[home].segment == segment_ || !behind.cores.empty()) return false;
    for (const NodeId edge : behind.edge) load(edge, fusions_[home].body);
    for (const NodeId inner : behind.inner) {
      fusions_[home].body.computed.insert(inner);
      states_[inner].home = home;
    }
    return true;
  }

  static bool is_full(const Fusion& fusion) {
    return length(fusion.body.computed) + length(fusion.body.loads) > kMaxFusion || length(fusion.stores) > kMaxFusion;
  }

  /// The fusion that can take a cone without a core: the last that has one of its values at hand, provided that all
  /// else it needs is ready by then. Otherwise -1.
  int host(const Cone& cone, const Shape& shape, std::optional<AxisRange> reduced) {
    int last = -1;
    for (const NodeId id : cone.edge) {
      if (graph_[id].shape == shape) last = std::max({last, states_[id].home, states_[id].last_reader});
    }
    if (last < 0 || !cone.cores.empty()) return -1;
    const Fusion& fusion = fusions_[last];
    if (fusion.segment != segment_ || is_full(fusion)) return -1;
    if (reduced &&
        (fusion.reduced.value_or(*reduced) != *reduced || (fusion.core_node >= 0 && !by_channel(*reduced, shape)))) {
      return -1;
    }
    const auto is_ready = [&](NodeId id) {
      if (states_[id].is_free || (graph_[id].shape == shape && fusion.body.has(id))) return true;
      return (states_[id].view ? writers_[states_[id].view->buffer] : states_[id].home) < last;
    };
    return std::ranges::all_of(cone.edge, is_ready) ? last : -1;
  }

  /// A core's sums, or their product with a vector if that has the narrower type, as for a balanced filter.
  [[nodiscard]] NodeId scaled_down(NodeId core, const Cone& cone) const {
    const auto user = std::ranges::find_if(cone.inner, [&](NodeId id) {
      const Node& node = graph_[id];
      return (node.op == Op::Mul || node.op == Op::Fma) && node.args[0] == core && graph_[core].op == Op::Conv &&
             is_half(node.dtype) && graph_[core].dtype == DType::Float32 && graph_[node.args.back()].shape.size() == 1;
    });
    return user == cone.inner.end() ? core : *user;
  }

  static bool by_channel(AxisRange reduced, const Shape& shape) { return reduced == AxisRange{0, length(shape) - 1}; }

  /// Returns a fusion that has the root's value, and that can reduce it over `reduced`.
  int place(NodeId root, std::optional<AxisRange> reduced = {}) {
    const Node& node = graph_[root];
    Cone behind = cone(root);
    if (!behind.cores.empty() && reduced && !by_channel(*reduced, node.shape)) {
      view(root);
      behind = cone(root);
    }
    while (behind.cores.size() > 1) {
      view(scaled_down(std::ranges::min(behind.cores), behind));
      behind = cone(root);
    }
    int fusion = host(behind, node.shape, reduced);
    if (fusion < 0) fusion = behind.cores.empty() ? add_fusion(node) : add_core_fusion(behind.cores[0]);

    for (const NodeId id : behind.inner) {
      fusions_[fusion].body.computed.insert(id);
      states_[id].home = fusion;
    }
    // What is in memory comes first, since recomputing the rest may get by with the same loads.
    std::ranges::stable_partition(behind.edge, [&](NodeId id) { return states_[id].view.has_value(); });
    for (const NodeId id : behind.edge) {
      if (!fusions_[fusion].body.has(id) && !recompute(id, fusion, reduced)) load(id, fusions_[fusion].body);
      if (graph_[id].shape == node.shape && !states_[id].is_free) {
        states_[id].last_reader = std::max(states_[id].last_reader, fusion);
      }
    }
    return fusion;
  }

  void load(NodeId id, Body& body) {
    if (states_[id].is_free) {
      body.computed.insert(id);
      for (const NodeId arg : graph_[id].args) load(arg, body);
    } else if (!body.has(id)) {
      body.loads[id] = view(id);
    }
  }

  /// Computes another fusion's value again, if that moves fewer bytes than storing and loading it.
  bool recompute(NodeId root, int index, std::optional<AxisRange> reduced) {
    Fusion& fusion = fusions_[index];
    const Node& node = graph_[root];
    if (states_[root].is_leaf || states_[root].view || fusions_[states_[root].home].segment != segment_) return false;
    // Stop at an earlier segment's values too: they are saved anyway.
    const Cone behind = walk(root, [&](NodeId id) {
      const State& state = states_[id];
      return state.view || fusion.body.has(id) || (state.home >= 0 && fusions_[state.home].segment != segment_);
    });
    std::vector<NodeId> sources = behind.edge;
    if (!behind.cores.empty()) {
      const Node& core = graph_[behind.cores[0]];
      const bool has_room = fusion.core_node < 0 && fusion.stores.empty() && fusion.reductions.empty() &&
                            index == length(fusions_) - 1 && (!reduced || by_channel(*reduced, node.shape));
      const auto is_partial = [&](const auto& load) { return plan_.buffers[load.second.buffer].partial; };
      if (behind.cores.size() > 1 || !is_pooling_gradient(core.op) || !has_room) return false;
      if (std::ranges::any_of(fusion.body.loads, is_partial)) return false;
      sources.insert(sources.end(), core.args.begin(), core.args.end());
    }
    int64_t bits = 0;
    for (const NodeId id : sources) {
      if (states_[id].is_free || fusion.body.has(id)) continue;
      if (!states_[id].view || writers_[states_[id].view->buffer] >= index) return false;
      bits += elements(plan_.buffers[states_[id].view->buffer].shape) * stored_bits(graph_[id]);
    }
    if (bits >= 2 * elements(node.shape) * stored_bits(node) || length(behind.inner) > kMaxCone) return false;

    fusion.body.computed.insert(behind.inner.begin(), behind.inner.end());
    for (const NodeId id : behind.edge) load(id, fusion.body);
    if (!behind.cores.empty()) attach_core(fusion, behind.cores[0], make_core(behind.cores[0]));
    return true;
  }

  /// The operands' kernels must exist first: fusions run in the order of their making.
  int add_core_fusion(NodeId id) {
    const Node& node = graph_[id];
    Body prologue;
    if (is_pooling(node.op)) {
      const Cone behind = cone(node.args[0]);
      prologue.computed.insert(behind.inner.begin(), behind.inner.end());
      for (const NodeId edge : behind.edge) load(edge, prologue);
    }
    Core core = make_core(id);
    states_[id].home = add_fusion(node);
    fusions_.back().prologue = std::move(prologue);
    attach_core(fusions_.back(), id, std::move(core));
    return states_[id].home;
  }

  static void attach_core(Fusion& fusion, NodeId id, Core core) {
    fusion.core = std::move(core);
    fusion.core_node = id;
    fusion.body.computed.insert(id);
  }

  int add_fusion(const Node& root) {
    fusions_.push_back({.shape = root.shape, .segment = segment_, .label = root.label});
    return length(fusions_) - 1;
  }

  BufferId add_buffer(const Shape& shape, DType dtype, int writer, bool partial = false) {
    plan_.buffers.push_back(
        {.shape = shape, .dtype = dtype, .partial = partial, .bytes = elements(shape) * size_of(dtype)});
    writers_.push_back(writer);
    return length(writers_) - 1;
  }

  BufferId add_external(const std::string& name, const Node& node, const Strides& strides, bool aligned = true) {
    const BufferId id = add_buffer(node.shape, node.dtype, -1);
    Buffer& buffer = plan_.buffers[id];
    buffer.name = name;
    buffer.strides = strides;
    buffer.place = Place::External;
    buffer.aligned = aligned;
    return id;
  }

  const Graph& graph_;
  const TargetInfo& target_;
  std::vector<State> states_;
  Precision precision_;
  std::deque<Fusion> fusions_;
  std::vector<int> writers_;  ///< For each buffer, its fusion; -1 for an input.
  KernelPlan plan_;
  int segment_ = 0;
};

}  // namespace

KernelPlan partition(const Graph& graph, const TargetInfo& target) { return Partitioner(graph, target).run(); }

}  // namespace spotweld
