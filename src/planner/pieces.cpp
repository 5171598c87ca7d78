// A concatenation has no kernel. Its operands are stored side by side, and their other users read them there.
#include <ranges>

#include "graph/slicing.hpp"
#include "planner/placer.hpp"

namespace spotweld {

void Placer::reserve_pieces(const std::vector<NodeId>& ids) {
  for (const NodeId id : ids) {
    if (graph_[id].op != Op::Concat || states_[id].visited) continue;
    Piece piece{id};
    for (const NodeId arg : graph_[id].args) {
      // A test may move to forward, which must not write what backward does.
      const bool may_move = states_[arg].visited || graph_[arg].dtype == DType::Bool;
      if (!states_[arg].piece && !may_move && !is_view(graph_[arg].op)) states_[arg].piece = piece;
      piece.begin += graph_[arg].shape[concat_axis(graph_[id])];
    }
  }
}

Access Placer::store_piece(NodeId id, Piece piece) {
  const Access access = memory_of(id, piece);
  const int home = states_[id].home;
  const int fusion = home >= 0 && fusions_[home].segment == segment_ && !fusions_[home].is_full() ? home : place(id);
  fusions_[fusion].stores.push_back({id, access.buffer, access.strides, access.offset});
  writers_[access.buffer] = std::max(writers_[access.buffer], fusion);
  precision_.mark_stored(id);
  return access;
}

void Placer::complete(NodeId concat) {
  memory_of(concat);
  states_[concat].is_leaf = true;
  Piece piece{concat};
  for (const NodeId arg : graph_[concat].args) {
    if (states_[arg].piece == piece) view(arg);
    if (states_[arg].piece != piece || !states_[arg].is_in_piece) store_piece(arg, piece);
    piece.begin += graph_[arg].shape[concat_axis(graph_[concat])];
  }
}

Access Placer::memory_of(NodeId concat) {
  // From the outermost that has no memory yet, inward. A loop, since they may nest to any depth.
  std::vector<NodeId> nested;
  for (NodeId id = concat; !states_[id].view; id = states_[id].piece->whole) {
    nested.push_back(id);
    if (!states_[id].piece) break;
  }
  for (const NodeId id : nested | std::views::reverse) {
    State& state = states_[id];
    state.view = Access{.strides = dense_strides(graph_[id].shape)};
    const auto output = std::ranges::find_if(state.outputs, [&](const Destination& candidate) {
      return candidate.segment == segment_ && candidate.strides.empty() && !candidate.in_place;
    });
    if (state.piece) {
      state.view = memory_of(id, *state.piece);
      state.is_in_piece = true;
    } else if (output != state.outputs.end()) {
      state.view->buffer = output->buffer;
      state.outputs.erase(output);
    } else {
      state.view->buffer = add_buffer(graph_[id].shape, graph_[id].dtype, -1);
    }
  }
  return *states_[concat].view;
}

Access Placer::memory_of(NodeId id, Piece piece) {
  Access access = memory_of(piece.whole);
  const int axis = concat_axis(graph_[piece.whole]);
  access.offset += piece.begin * access.strides[axis];
  if (graph_[id].shape[axis] == 1) access.strides[axis] = 0;
  return access;
}

}  // namespace spotweld
