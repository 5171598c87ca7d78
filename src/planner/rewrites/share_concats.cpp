#include <utility>

#include "graph/slicing.hpp"
#include "planner/rewrites/patterns.hpp"
#include "planner/rewrites/rewrites.hpp"

namespace spotweld::rewrites {
namespace {

/// A concatenation's operands, with the tensor itself in place of slices that make up all of it.
std::vector<Tensor> whole_pieces(const Rewriter& graph, const Node& node) {
  const int axis = concat_axis(node);
  std::vector<Tensor> pieces;
  Tensor source;  // Of the latest `count` pieces, which are its first `covered` elements.
  int count = 0;
  int64_t covered = 0;
  for (const NodeId arg : node.args) {
    const auto shift = as_shift(pieces.emplace_back(graph(arg)));
    const bool is_slice = shift && shift->axis == axis;
    if (!is_slice || shift->source != source || shift->offset != covered) {
      source = is_slice && shift->offset == 0 ? shift->source : Tensor{};
      count = 0;
      covered = 0;
    }
    ++count;
    covered += graph[arg].shape[axis];
    if (!source || covered != source->shape[axis]) continue;
    pieces.resize(pieces.size() - count);
    pieces.push_back(std::exchange(source, {}));
  }
  return pieces;
}

}  // namespace

Graph share_concats(const Graph& source, Scope /*scope*/) {
  // By axis and first operand: the latest concatenation, which the next may extend.
  std::map<std::pair<int, NodeId>, NodeId> latest;
  return Rewriter::apply(source, [&](Rewriter& graph, const Node& node) -> Tensor {
    if (node.op != Op::Concat) return {};
    const int axis = concat_axis(node);
    Node shorter = node;
    const auto [entry, is_first] = latest.try_emplace({axis, node.args[0]}, graph.current());
    const NodeId earlier = std::exchange(entry->second, graph.current());
    const std::vector<NodeId>& prefix = graph[earlier].args;
    if (!is_first && std::ranges::mismatch(prefix, node.args).in1 == prefix.end()) {
      shorter.args.erase(shorter.args.begin(), shorter.args.begin() + length(prefix) - 1);
      shorter.args[0] = earlier;
    }
    return concat(whole_pieces(graph, shorter), axis);
  });
}

}  // namespace spotweld::rewrites
