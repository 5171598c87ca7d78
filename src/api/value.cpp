#include "api/value.hpp"

namespace spotweld::api {
namespace {

/// The same value, with leading axes of size 1.
Value with_rank(Value x, int rank) {
  for (int& axis : x.order) axis += rank - x.rank();
  x.shape.insert(x.shape.begin(), rank - x.rank(), 1);
  return x;
}

}  // namespace

Order default_order(int rank) { return rank == 4 ? Order{0, 2, 3, 1} : row_major(rank); }

Order natural_order(const Shape& shape) {
  Order long_axes = row_major(length(shape));
  std::erase_if(long_axes, [&](int axis) { return shape[axis] == 1; });
  return long_axes.size() <= 1 ? long_axes : default_order(length(shape));
}

Shape permute(const Shape& values, const Order& order) {
  Shape permuted;
  for (const int axis : order) permuted.push_back(values[axis]);
  return permuted;
}

core::Tensor arrange(const Value& x, const Order& order) {
  IndexMap map;
  std::vector<int64_t> positions;
  for (const int axis : x.order) {
    map.push_back({.steps = std::vector<int64_t>(order.size())});
    if (x.shape[axis] == 1) continue;
    positions.push_back(std::ranges::find(order, axis) - order.begin());
    map.back().steps[positions.back()] = 1;
  }
  const Shape shape = permute(x.shape, order);
  return std::ranges::is_sorted(positions) ? reshape(x.tensor, shape) : gather(x.tensor, shape, map);
}

Value from_core(core::Tensor x, const Order& order) {
  Shape shape(order.size());
  for (int i = 0; i < length(order); ++i) shape[order[i]] = x->shape[i];
  return {x, shape, order};
}

Broadcast broadcast(std::string_view op, std::span<const Value> operands) {
  Shape shape;
  for (const Value& x : operands) shape = broadcast_shapes(op, shape, x.shape);

  // A view of a computed value forces it into memory, so the first such operand of the full size sets the order.
  Broadcast all{.result = {{}, shape, natural_order(shape)}};
  int best = 0;
  for (const Value& operand : operands) {
    const Value x = with_rank(operand, length(shape));
    const int claim = x.shape != shape ? 0 : (x.tensor->args.empty() || is_view(x.tensor->op) ? 1 : 2);
    if (claim > best) all.result.order = x.order;
    best = std::max(best, claim);
  }

  Order& order = all.result.order;
  int rank = 0;
  for (const Value& operand : operands) {
    const Value x = with_rank(operand, length(shape));
    const bool is_suffix =
        x.order.size() <= order.size() && std::equal(x.order.rbegin(), x.order.rend(), order.rbegin());
    all.tensors.push_back(is_suffix ? x.tensor : arrange(x, order));
    rank = std::max(rank, all.tensors.back().rank());
  }
  order.erase(order.begin(), order.end() - rank);  // Leading axes of size 1 that no operand has.
  return all;
}

}  // namespace spotweld::api
