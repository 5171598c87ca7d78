#include "graph/slicing.hpp"
#include "planner/rewrites/patterns.hpp"
#include "planner/rewrites/rewrites.hpp"

namespace spotweld::rewrites {

Graph view_upsampling(const Graph& source, Scope /*scope*/) {
  return Rewriter::apply(source, [](Rewriter& graph, const Node& node) -> Tensor {
    if (!repeats_pixels(node)) return {};
    IndexMap map = identity_map(length(node.shape));
    for (int axis = 0; axis < length(node.as<Window>()); ++axis) {
      map[axis + 1].divisor = node.as<Window>()[axis].size;
      map[axis + 1].floors = map[axis + 1].divisor > 1;
    }
    return retype(gather(graph(node.args[0]), node.shape, map), node.dtype);
  });
}

}  // namespace spotweld::rewrites
