#include "graph/gradient.hpp"

#include <map>

#include "base/check.hpp"
#include "graph/gram.hpp"
#include "graph/norm.hpp"
#include "graph/ops.hpp"
#include "graph/rewriter.hpp"

namespace spotweld {
namespace {

/// One for each operand; null where none flows.
using Gradients = std::vector<Tensor>;

/// Undoes a broadcast.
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

Gradients pointwise_gradients(Tensor y, Tensor g) {
  const Tensor none;
  const Tensor zero = y.graph->constant(0);
  const Tensor a = y.arg(0);
  const Tensor b = arity(y->op) > 1 ? y.arg(1) : none;
  [[maybe_unused]] const Tensor c = arity(y->op) > 2 ? y.arg(2) : none;
  Gradients gradients{g};
  switch (y->op) {
#define SPOTWELD_UNPACK(...) __VA_ARGS__
#define SPOTWELD_CASE(op, name, arity, value, list) \
  case Op::op:                                      \
    gradients = {SPOTWELD_UNPACK list};             \
    break;
    SPOTWELD_POINTWISE_OPS(SPOTWELD_CASE)
    default:
      break;
  }
  for (int i = 0; i < length(gradients); ++i) {
    if (gradients[i]) gradients[i] = sum_to(gradients[i], y.arg(i)->shape);
  }
  return gradients;
}

/// Solves each coordinate for the one axis that drives it. Axes that drive none were broadcast.
Tensor gather_gradient(Tensor y, Tensor g) {
  const Tensor x = y.arg(0);
  Shape driving(y.rank(), 1);
  IndexMap inverse(y.rank(), Coordinate{.steps = std::vector<int64_t>(x.rank())});
  for (int axis = 0; axis < x.rank(); ++axis) {
    const auto& [steps, offset, divisor] = y->as<IndexMap>()[axis];
    const auto driver = std::ranges::max_element(steps) - steps.begin();
    const auto drivers = length(steps) - std::ranges::count(steps, 0);
    if (drivers == 0 && x->shape[axis] == 1) continue;
    check(drivers == 1 && steps[driver] > 0, "gradient: a gather whose windows overlap has none");
    driving[driver] = y->shape[driver];
    inverse[driver].steps[axis] = divisor;
    inverse[driver].offset = -offset;
    inverse[driver].divisor = steps[driver];
  }
  return gather(sum_to(g, driving), x->shape, inverse);
}

Gradients conv_gradients(Tensor y, Tensor g) {
  Gradients gradients;
  for (const auto& [window, transposed] : y->as<std::vector<Term>>()) {
    const Tensor x = y.arg(length(gradients));
    const Tensor w = y.arg(length(gradients) + 1);
    const Tensor dw = transposed ? wgrad(g, x, window, w->shape) : wgrad(x, g, window, w->shape);
    gradients.insert(gradients.end(), {transposed ? conv(g, w, window) : dgrad(g, w, window, x->shape), dw});
  }
  return gradients;
}

Gradients operand_gradients(Tensor y, Tensor g) {
  if (is_pointwise(y->op)) return pointwise_gradients(y, g);
  const Tensor x = y.arg(0);
  switch (y->op) {
    case Op::Reshape:
      return {reshape(g, x->shape)};
    case Op::Gather:
      return {gather_gradient(y, g)};
    case Op::Sum: {
      Shape kept = x->shape;
      std::fill(kept.begin() + y->as<AxisRange>().begin, kept.begin() + y->as<AxisRange>().end, 1);
      return {broadcast_to(reshape(retype(g, x->dtype), kept), x->shape)};
    }
    case Op::Moments:
      return {broadcast_to(g * (1 / static_cast<double>(rows(x->shape))), x->shape)};
    case Op::Conv:
      return conv_gradients(y, g);
    case Op::Wgrad: {
      const Tensor filter = retype(g, x->dtype);
      return {dgrad(y.arg(1), filter, y->as<Window>(), x->shape), conv(x, filter, y->as<Window>())};
    }
    case Op::MaxPool:
      return {y.graph->add(Op::MaxPoolGrad, {g, argmax(y)}, x->shape, x->dtype, y->attribute)};
    case Op::SumPool:
      return {y.graph->add(Op::SumPoolGrad, {retype(g, x->dtype)}, x->shape, x->dtype, y->attribute)};
    case Op::BatchNorm:
      return batch_norm_gradients(y, g);
    case Op::GramNorm:
      return gram_norm_gradients(y, g);
    default:
      fail("gradient: {} has no derivative", name(y->op));
  }
}

/// One reverse sweep. It builds every operand's gradient; those that nobody uses are dropped as dead nodes.
class Sweep {
 public:
  explicit Sweep(Tensor request) : totals_(request.graph->size()) {
    Graph& graph = *request.graph;
    for (int i = 1; i < length(request->args); i += 2) accumulate(request.arg(i), request.arg(i + 1));
    for (NodeId id = request.id; id >= 0; --id) {
      const Tensor y{&graph, id};
      if (!totals_[id] || y->args.empty()) continue;
      graph.set_label(y->label);
      // A gradient passes a cast unrounded, so that fp32 weights get their gradients in full.
      const Tensor g = y->op == Op::Cast ? totals_[id] : retype(totals_[id], y->dtype);
      if (y->op == Op::Second) {
        const Tensor x = y.arg(0).arg(0);
        accumulate(x, (x - y.arg(0)) * (g * (2 / static_cast<double>(rows(x->shape)))));
        continue;
      }
      const Gradients gradients = operand_gradients(y, g);
      for (int i = 0; i < length(gradients); ++i) accumulate(y.arg(i), gradients[i]);
    }
  }

  [[nodiscard]] Tensor gradient(Tensor x) const {
    const Tensor total = x.id < length(totals_) ? totals_[x.id] : Tensor{};
    if (!total) return x.graph->constant(0, x->dtype, x->shape);
    x.graph->set_label(total->label);
    return retype(total, x->dtype);
  }

 private:
  void accumulate(Tensor x, Tensor g) {
    if (g && is_float(x->dtype)) totals_[x.id] = totals_[x.id] ? totals_[x.id] + g : g;
  }

  std::vector<Tensor> totals_;
};

}  // namespace

Graph differentiate(const Graph& graph) {
  std::map<std::vector<NodeId>, Sweep> sweeps;
  return Rewriter::apply(graph, [&](Rewriter& rewriter, const Node& node) -> Tensor {
    if (node.op != Op::Gradient) return {};
    const Tensor request = rewriter.copy(node);
    const std::vector<NodeId> seeds(node.args.begin() + 1, node.args.end());
    return sweeps.try_emplace(seeds, request).first->second.gradient(request.arg(0));
  });
}

}  // namespace spotweld
