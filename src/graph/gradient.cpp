#include "graph/gradient.hpp"

#include <map>

#include "base/check.hpp"
#include "graph/attention.hpp"
#include "graph/gradient_rules.hpp"
#include "graph/gram.hpp"
#include "graph/group_norm.hpp"
#include "graph/norm.hpp"
#include "graph/ops.hpp"
#include "graph/rewriter.hpp"
#include "graph/slicing.hpp"
#include "graph/softmax.hpp"
#include "graph/sync_norm.hpp"

namespace spotweld {
namespace {

/// Solves each coordinate for the one axis that drives it. Axes that drive none were broadcast.
Tensor gather_gradient(Tensor y, Tensor g) {
  const Tensor x = y.arg(0);
  Shape driving(y.rank(), 1);
  IndexMap inverse(y.rank(), Coordinate{.steps = std::vector<int64_t>(x.rank())});
  for (int axis = 0; axis < x.rank(); ++axis) {
    const auto& [steps, offset, divisor, floors] = y->as<IndexMap>()[axis];
    const auto driver = std::ranges::find_if(steps, std::identity{}) - steps.begin();
    const auto drivers = length(steps) - std::ranges::count(steps, 0);
    if (drivers == 0 && x->shape[axis] == 1) continue;
    check(drivers == 1 && !floors, "gradient: a gather whose windows overlap has none");
    const int64_t sign = steps[driver] < 0 ? -1 : 1;
    driving[driver] = y->shape[driver];
    inverse[driver].steps[axis] = sign * divisor;
    inverse[driver].offset = -sign * offset;
    inverse[driver].divisor = sign * steps[driver];
  }
  return gather(sum_to(g, driving), x->shape, inverse);
}

Gradients operand_gradients(Tensor y, Tensor g) {
  if (is_pointwise(y->op)) {
    Gradients gradients = pointwise_gradients(y, g);
    for (int i = 0; i < length(gradients); ++i) {
      if (gradients[i]) gradients[i] = sum_to(gradients[i], y.arg(i)->shape);
    }
    return gradients;
  }
  if (is_reduction(y->op)) return {reduction_gradient(y, g)};
  switch (y->op) {
    case Op::Reshape:
      return {reshape(g, y.arg(0)->shape)};
    case Op::Gather:
      return {gather_gradient(y, g)};
    case Op::Concat:
      return concat_gradients(y, g);
    case Op::Conv:
    case Op::Wgrad:
      return contraction_gradients(y, g);
    case Op::MaxPool:
    case Op::SumPool:
    case Op::MaxPoolGrad:
    case Op::SumPoolGrad:
      return {pooling_gradient(y, g)};
    case Op::Resample:
      return {resampling_gradient(y, g)};
    case Op::BatchNorm:
      return batch_norm_gradients(y, g);
    case Op::SyncNorm:
      return sync_norm_gradients(y, g);
    case Op::GramNorm:
      return gram_norm_gradients(y, g);
    case Op::GroupNorm:
      return group_norm_gradients(y, g);
    case Op::Softmax:
      return {softmax_gradient(y, g)};
    case Op::Attention:
      return attention_gradients(y, g);
    default:
      fail("gradient: {} has no derivative", name(y->op));
  }
}

/// One reverse sweep. It builds every operand's gradient; those that nobody uses are dropped as dead nodes.
class Sweep {
 public:
  explicit Sweep(Tensor request) {
    Graph& graph = *request.graph;
    for (int i = 1; i < length(request->args); i += 2) accumulate(request.arg(i), request.arg(i + 1));
    // Operands come before their users, so what the loop adds to the map is still ahead of it.
    for (const auto& [id, total] : totals_) {
      const Tensor y{&graph, id};
      if (y->args.empty()) continue;
      graph.set_label(y->label);
      // A gradient passes a cast unrounded, so that fp32 weights get their gradients in full.
      const Tensor g = y->op == Op::Cast ? total : retype(total, arithmetic(y->dtype));
      if (y->op == Op::Second) {
        accumulate(y.arg(0).arg(0), variance_gradient(y.arg(0), g));
        continue;
      }
      const Gradients gradients = operand_gradients(y, g);
      for (int i = 0; i < length(gradients); ++i) accumulate(y.arg(i), gradients[i]);
    }
  }

  [[nodiscard]] Tensor gradient(Tensor x) const {
    if (!totals_.contains(x.id)) return x.graph->constant(0, arithmetic(x->dtype), x->shape);
    const Tensor total = totals_.at(x.id);
    x.graph->set_label(total->label);
    return retype(total, arithmetic(x->dtype));
  }

 private:
  void accumulate(Tensor x, Tensor g) {
    if (!g || !is_float(x->dtype)) return;
    Tensor& total = totals_[x.id];
    total = total ? add_gradients(total, g) : g;
  }

  std::map<NodeId, Tensor, std::greater<>> totals_;
};

}  // namespace

Tensor sum_to(Tensor g, const Shape& shape) {
  Shape padded(g.rank() - length(shape), 1);
  padded.insert(padded.end(), shape.begin(), shape.end());
  for (int end = g.rank(); end > 0; --end) {
    int begin = end;
    while (begin > 0 && padded[begin - 1] == 1) --begin;
    if (product(g->shape, begin, end) > 1) g = sum(g, {begin, end});
    end = begin + (begin == end ? 0 : 1);
  }
  return reshape(g, shape);
}

Graph differentiate(const Graph& graph) {
  std::map<std::vector<NodeId>, Sweep> sweeps;
  const bool has_gradients = std::ranges::count(graph.nodes(), Op::Gradient, &Node::op) > 0;
  const auto expand = [&](Rewriter& rewriter, const Node& node) -> Tensor {
    // A dgrad has the same filter, but another operand than the one whose limit is known.
    if (has_gradients && node.is_calibrated()) return rewriter(node.args[0]);
    if (node.op != Op::Gradient) return {};
    const Tensor request = rewriter.copy(node);
    const std::vector<NodeId> seeds(node.args.begin() + 1, node.args.end());
    return sweeps.try_emplace(seeds, request).first->second.gradient(request.arg(0));
  };
  // A first derivative takes a few ops for each. Nested ones multiply, and would fill the memory.
  constexpr int kOpsEach = 16;
  return Rewriter::apply(graph, expand, Graph::kMaxOps + kOpsEach * graph.size());
}

}  // namespace spotweld
