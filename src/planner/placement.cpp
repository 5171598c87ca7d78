// Which fusion computes a value.
#include "planner/placer.hpp"

namespace spotweld {
namespace {

/// A core's sums, or their product with a vector if that has the narrower type, as for a balanced filter.
NodeId scaled_down(const Graph& graph, NodeId core, const Cone& cone) {
  const auto user = std::ranges::find_if(cone.inner, [&](NodeId id) {
    const Node& node = graph[id];
    return (node.op == Op::Mul || node.op == Op::Fma) && node.args[0] == core && graph[core].op == Op::Conv &&
           is_half(node.dtype) && size_of(graph[core].dtype) == 4 && graph[node.args.back()].shape.size() == 1;
  });
  return user == cone.inner.end() ? core : *user;
}

/// The mean of each image and channel, or a view of it.
bool is_image_mean(const Graph& graph, NodeId id) {
  const Node& node = graph[is_view(graph[id].op) ? graph[id].args[0] : id];
  return node.op == Op::Moments && node.shape.size() > 1;
}

}  // namespace

Cone Placer::walk(NodeId root, const std::function<bool(NodeId)>& ends) {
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

Cone Placer::cone(NodeId root) {
  return walk(root, [&](NodeId id) { return states_[id].home >= 0 || hoist(id); });
}

bool Placer::can_reduce(NodeId core, AxisRange reduced) const {
  const Node& node = graph_[core];
  if (by_channel(reduced, node.shape)) return true;
  if (!target_.reduces_images || node.op != Op::Conv || reduced != AxisRange{1, length(node.shape) - 1}) return false;
  const Term& term = node.term();
  return term.groups == 1 && (term.batches == 1 || term.batches == node.shape[0]) && has_large_images(node.shape);
}

int Placer::host(const Cone& cone, const Shape& shape, std::optional<AxisRange> reduced) {
  int last = -1;
  for (const NodeId id : cone.edge) {
    if (graph_[id].shape == shape) last = std::max({last, states_[id].home, states_[id].last_reader});
  }
  if (last < 0 || !cone.cores.empty()) return -1;
  const Fusion& fusion = fusions_[last];
  if (fusion.segment != segment_ || fusion.is_full()) return -1;
  if (reduced && (fusion.reduced.value_or(*reduced) != *reduced ||
                  (fusion.core_node >= 0 && !can_reduce(fusion.core_node, *reduced)))) {
    return -1;
  }
  const auto is_ready = [&](NodeId id) {
    if (states_[id].is_free || (graph_[id].shape == shape && fusion.body.has(id))) return true;
    return (states_[id].view ? writers_[states_[id].view->buffer] : states_[id].home) < last;
  };
  return std::ranges::all_of(cone.edge, is_ready) ? last : -1;
}

int Placer::place(NodeId root, std::optional<AxisRange> reduced) {
  const Node& node = graph_[root];
  Cone behind = cone(root);
  // The passes of a norm along the channels share a launch, and move wide values faster than an epilogue does.
  const bool sees_rows = reduced && has_row_values(behind, node.shape);
  const auto ends_before = [&](NodeId core) {
    const bool is_fast = core >= 0 && is_half(graph_[core].dtype);
    return is_fast && (sees_rows || (states_[root].has_row_sums && !is_half(node.dtype)));
  };
  const auto is_mean = [&](NodeId id) { return is_image_mean(graph_, id); };
  if (std::ranges::any_of(behind.cores, ends_before) || (reduced && std::ranges::any_of(behind.edge, is_mean))) {
    store_before_norm(root);
    behind = cone(root);
  }
  if (!behind.cores.empty() && reduced && !can_reduce(std::ranges::max(behind.cores), *reduced)) {
    // In backward, a product that is only summed is of a gradient that is stored anyway, as behind a gate.
    const bool is_only_summed = segment_ > 0 && states_[root].users.size() == 1;
    if (is_only_summed) {
      store_before_norm(root);
    } else {
      view(root);
    }
    behind = cone(root);
  }
  while (behind.cores.size() > 1) {
    view(scaled_down(graph_, std::ranges::min(behind.cores), behind));
    behind = cone(root);
  }
  int fusion = host(behind, node.shape, reduced);
  if (fusion < 0 || ends_before(fusions_[fusion].core_node))
    fusion = behind.cores.empty() ? add_fusion(node) : add_core_fusion(behind.cores[0]);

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

bool Placer::has_row_values(const Cone& cone, const Shape& shape) const {
  const auto is_per_row = [&](NodeId id) {
    return !states_[id].is_free && graph_[id].shape == with_channels(shape, 1);
  };
  return rows(shape) > 1 && channels(shape) > 1 && std::ranges::any_of(cone.edge, is_per_row);
}

// The passes compute again whatever is wider than the core's result, or needs a value for each image, as an
// activation's slope does.
void Placer::store_before_norm(NodeId root) {
  const auto is_per_image = [&](NodeId id) {
    return graph_[id].shape != graph_[root].shape && rows(graph_[id].shape) > 1;
  };
  for (Cone behind = cone(root); !behind.cores.empty(); behind = cone(root)) {
    const NodeId core = std::ranges::min(behind.cores);
    NodeId last = core;
    const auto uses_last = [&](NodeId id) { return contains(graph_[id].args, last); };
    while (std::ranges::count_if(behind.inner, uses_last) == 1) {
      const NodeId user = *std::ranges::find_if(behind.inner, uses_last);
      const bool is_wider = size_of(graph_[user].dtype) > size_of(graph_[core].dtype);
      if (user == root || is_wider || std::ranges::any_of(cone(user).edge, is_per_image)) break;
      last = user;
    }
    view(last);
  }
}

void Placer::load(NodeId id, Body& body) {
  if (states_[id].is_free) {
    body.computed.insert(id);
    for (const NodeId arg : graph_[id].args) load(arg, body);
  } else if (!body.has(id)) {
    body.loads[id] = view(id);
  }
}

int Placer::add_core_fusion(NodeId id) {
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
  fusions_.back().attach(id, std::move(core));
  return states_[id].home;
}

int Placer::add_fusion(const Node& root) {
  fusions_.push_back({.shape = root.shape, .segment = segment_, .label = root.label});
  return length(fusions_) - 1;
}

}  // namespace spotweld
