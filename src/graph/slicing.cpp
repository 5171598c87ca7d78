#include "graph/slicing.hpp"

#include "base/check.hpp"
#include "graph/gradient_rules.hpp"
#include "graph/ops.hpp"

namespace spotweld {
namespace {

/// Along one axis, element `i` of the result is element `offset + step * i` of x.
Tensor along(Tensor x, int axis, int64_t size, int64_t offset, int64_t step = 1) {
  Shape shape = x->shape;
  shape[axis] = size;
  IndexMap map = identity_map(x.rank());
  map[axis].steps[axis] = size > 1 ? step : 1;
  map[axis].offset = offset;
  return gather(x, shape, map);
}

/// The `count` elements that `mode` puts before x, or after it.
Tensor border(Tensor x, int axis, int64_t count, bool is_after, Padding mode) {
  const int64_t size = x->shape[axis];
  if (mode == Padding::Reflect) return along(x, axis, count, is_after ? size - 2 : count, -1);
  if (mode == Padding::Circular) return along(x, axis, count, is_after ? 0 : size - count);
  Shape shape = x->shape;
  shape[axis] = count;
  return broadcast_to(along(x, axis, 1, is_after ? size - 1 : 0), shape);
}

}  // namespace

Tensor slice(Tensor x, int axis, int64_t begin, int64_t end, int64_t step) {
  return along(x, axis, (end - begin - 1) / step + 1, begin, step);
}

Tensor concat(const std::vector<Tensor>& pieces, int axis) {
  if (pieces.size() == 1) return pieces[0];
  Shape shape = pieces[0]->shape;
  shape[axis] = 0;
  for (const Tensor piece : pieces) {
    shape[axis] += piece->shape[axis];
    check_shape("concat", shape);
  }
  return pieces[0].graph->add(Op::Concat, pieces, shape, pieces[0]->dtype, Axes{axis});
}

Tensor pad(Tensor x, int axis, int64_t before, int64_t after, Padding mode) {
  const int64_t size = x->shape[axis];
  const int64_t most = mode == Padding::Reflect ? size - 1 : mode == Padding::Circular ? size : kTooManyElements;
  check(std::min(before, after) >= 0 && std::max(before, after) <= most,
        "pad: on an axis of size {}, amounts must be from 0 to {}, got {} and {}", size, most, before, after);
  std::vector<Tensor> pieces{x};
  if (before > 0) pieces.insert(pieces.begin(), border(x, axis, before, false, mode));
  if (after > 0) pieces.push_back(border(x, axis, after, true, mode));
  return concat(pieces, axis);
}

std::optional<Shift> as_shift(Tensor x) {
  if (x->op != Op::Gather || x.arg(0).rank() != x.rank()) return {};
  const auto axis = static_cast<int>(std::ranges::mismatch(x->shape, x.arg(0)->shape).in1 - x->shape.begin());
  if (axis == x.rank()) return {};
  Shape shape = x.arg(0)->shape;
  shape[axis] = x->shape[axis];
  IndexMap map = identity_map(x.rank());
  map[axis].offset = x->as<IndexMap>()[axis].offset;
  if (shape != x->shape || map != x->as<IndexMap>()) return {};
  return Shift{x.arg(0), axis, map[axis].offset};
}

Tensor add_gradients(Tensor a, Tensor b) {
  auto first = as_shift(a);
  auto second = as_shift(b);
  if (!first || !second || first->axis != second->axis || a->dtype != b->dtype) return a + b;
  if (first->offset < second->offset) std::swap(first, second);
  const int axis = first->axis;
  if (first->offset - first->source->shape[axis] != second->offset) return a + b;
  return along(concat({first->source, second->source}, axis), axis, a->shape[axis], first->offset);
}

Gradients concat_gradients(Tensor y, Tensor g) {
  const int axis = concat_axis((*y.graph)[y.id]);
  Gradients gradients;
  for (int64_t begin = 0; begin < y->shape[axis]; begin += gradients.back()->shape[axis])
    gradients.push_back(along(g, axis, y.arg(length(gradients))->shape[axis], begin));
  return gradients;
}

}  // namespace spotweld
