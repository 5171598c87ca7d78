// What is stored or saved for backward, and what is computed again instead.
#include <ranges>
#include <utility>

#include "planner/placer.hpp"

namespace spotweld {
namespace {

/// Made by `stored`.
bool is_stored_operand(const Graph& graph, NodeId id) {
  const Node& node = graph[id];
  return node.op == Op::Gather && node.shape == graph[node.args[0]].shape &&
         node.as<IndexMap>() == identity_map(length(node.shape));
}

}  // namespace

void Placer::forget_fleeting_memory() {
  for (State& state : states_) {
    if (!state.view || !graph_.fleeting().contains(plan_.buffers[state.view->buffer].name)) continue;
    state.lost = std::exchange(state.view, std::nullopt);
    state.forward_reader = state.last_reader;
  }
}

int Placer::keeper(NodeId id) {
  State& state = states_[id];
  if (state.home >= 0 || !state.lost) return state.home;
  if (state.forward_reader < 0 || fusions_[state.forward_reader].is_full()) {
    state.forward_reader = add_fusion(graph_[id]);
    fusions_.back().segment = 0;
    fusions_.back().body.loads[id] = *state.lost;
  }
  return state.forward_reader;
}

void Placer::forget_cheap_values(const std::vector<NodeId>& ids) {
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
      // A group norm's operand is saved as a copy if it is fleeting.
      const bool is_kept = view || (states_[arg].lost && node.op == Op::Fma && is_stored_operand(graph_, arg));
      return states_[arg].is_free || is_own_vector || (is_kept && earlier.contains(arg));
    };
    const bool is_cheap = is_pointwise(node.op) && rows(node.shape) > 1 && std::ranges::all_of(node.args, is_at_hand);
    if (is_cheap && !states_[id].view) states_[id].home = -1;
  }
}

bool Placer::hoist(NodeId id) {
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

bool Placer::repeats_product(NodeId root, NodeId core, const Fusion& fusion, bool reduces) const {
  const Node& product = graph_[core];
  if (segment_ == 0 || product.op != Op::Conv || product.args.size() > 2 || product.shape != fusion.shape) return false;
  const Term& term = product.term();
  const auto is_placed = [&](NodeId id) { return states_[id].home >= 0; };
  if (!term.window.empty() || term.groups * term.batches > 1 || !std::ranges::all_of(states_[root].users, is_placed) ||
      fusion.body.computed.empty())
    return false;
  if (repeats_products_) return *repeats_products_;

  // An epilogue reduces slowly, and moves wider tensors slowly. And without a core, the fusion may yet become a
  // prologue.
  const NodeId result = *fusion.body.computed.rbegin();
  const auto is_wide = [&](NodeId id) { return graph_[id].shape == product.shape && size_of(graph_[id].dtype) > 2; };
  const auto is_core = [&](NodeId id) { return graph_[id].op == Op::Conv || graph_[id].op == Op::Wgrad; };
  if (reduces || !target_.uses_tensor_cores(product.dtype) || is_wide(result) ||
      std::ranges::any_of(std::views::keys(fusion.body.loads), is_wide) ||
      std::ranges::all_of(states_[result].users, is_core))
    return false;
  // Two passes over the result go, of which the epilogue's slowness takes a third.
  constexpr double kLaunchUs = 4;
  const auto pixels = static_cast<double>(rows(product.shape));
  const auto wide = static_cast<double>(channels(product.shape));
  const auto narrow = static_cast<double>(channels(graph_[product.args[0]].shape));
  return 2 * pixels * ((1.33 * wide - narrow) / target_.rates.bytes - wide * narrow / target_.rates.tensor_flops) >
         kLaunchUs;
}

bool Placer::recompute(NodeId root, int index, std::optional<AxisRange> reduced) {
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
    if (behind.cores.size() > 1 || !has_room) return false;
    if (!is_pooling_gradient(core.op) && !repeats_product(root, behind.cores[0], fusion, reduced.has_value()))
      return false;
    if (std::ranges::any_of(fusion.body.loads, is_partial)) return false;
    sources.insert(sources.end(), core.args.begin(), core.args.end());
  }
  const auto stored_bits = [](const Node& value) { return value.dtype == DType::Bool ? 1 : 8 * size_of(value.dtype); };
  int64_t bits = 0;
  for (const NodeId id : sources) {
    if (states_[id].is_free || fusion.body.has(id)) continue;
    if (!states_[id].view || writers_[states_[id].view->buffer] >= index) return false;
    const Shape& whole = plan_.buffers[states_[id].view->buffer].shape;
    bits += std::min(elements(whole), elements(graph_[id].shape)) * stored_bits(graph_[id]);
  }
  if (bits >= 2 * elements(node.shape) * stored_bits(node) || length(behind.inner) > kMaxCone) return false;

  fusion.body.computed.insert(behind.inner.begin(), behind.inner.end());
  for (const NodeId id : behind.edge) load(id, fusion.body);
  if (!behind.cores.empty()) fusion.attach(behind.cores[0], make_core(behind.cores[0]));
  return true;
}

}  // namespace spotweld
