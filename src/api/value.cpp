#include "api/value.hpp"

namespace spotweld::api {
namespace {

/// The same value, with leading axes of size 1.
Value with_rank(Value x, int rank) {
  for (int& axis : x.order) axis += rank - x.rank();
  x.shape.insert(x.shape.begin(), rank - x.rank(), 1);
  return x;
}

Order long_axes(Order axes, const Shape& shape) {
  std::erase_if(axes, [&](int axis) { return shape[axis] == 1; });
  return axes;
}

}  // namespace

Order channels_last(int rank) {
  Order order = row_major(rank);
  if (rank > 2) std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  return order;
}

Order memory_order(const Shape& shape, const Strides& strides) {
  const auto stride = [&](int axis) { return strides[axis]; };
  Order order;
  for (const Preference usual : {default_order, row_major}) {
    order = usual(length(shape));
    Order decisive = long_axes(order, shape);
    std::erase_if(decisive, [&](int axis) { return stride(axis) == 0; });
    if (std::ranges::is_sorted(decisive, std::greater{}, stride)) return order;
  }
  std::ranges::stable_sort(order, std::greater{}, stride);
  return order;
}

Order natural_order(const Shape& shape, const Order& otherwise) {
  const Order axes = long_axes(row_major(length(shape)), shape);
  return axes.size() <= 1 ? axes : otherwise;
}

Order usual_order(const Value& x) {
  const auto keeps = [&](const Order& order) { return long_axes(order, x.shape) == long_axes(x.order, x.shape); };
  const Order usual = default_order(x.rank());
  return !keeps(usual) && keeps(channels_last(x.rank())) ? channels_last(x.rank()) : usual;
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
    positions.push_back(position_of(order, axis));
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

Value reshaped(const Value& x, const Shape& shape) {
  const Order from = long_axes(row_major(x.rank()), x.shape);
  const Order to = long_axes(row_major(length(shape)), shape);
  const Order stored = long_axes(x.order, x.shape);
  std::map<int64_t, Order> runs;  // The new axes for each run of old ones, by its place in memory.
  for (auto old = from.begin(), next = to.begin(); old != from.end();) {
    const auto first = std::ranges::find(stored, *old);
    auto place = first;
    Order& run = runs[first - stored.begin()];
    for (int64_t taken = 1, given = 1; run.empty() || taken != given;) {
      if (given < taken) {
        given *= shape[run.emplace_back(*next++)];
      } else if (place != stored.end() && *place++ == *old) {
        taken *= x.shape[*old++];
      } else {
        return from_core(reshape(arrange(x, row_major(x.rank())), shape), row_major(length(shape)));
      }
    }
  }
  Order order;
  for (const auto& [place, run] : runs) order.insert(order.end(), run.begin(), run.end());
  return {reshape(x.tensor, permute(shape, order)), shape, order};
}

std::pair<Value, AxisRange> with_neighbours(const Value& x, const Order& axes) {
  Order order = x.order;
  std::ranges::copy_if(axes, std::back_inserter(order), [&](int axis) { return !contains(x.order, axis); });
  const auto is_other = [&](int axis) { return !contains(axes, axis); };
  auto first = std::ranges::find_if_not(order, is_other);
  if (std::any_of(first, first + length(axes), is_other))
    first = std::ranges::stable_partition(order, is_other).begin();
  const auto begin = static_cast<int>(first - order.begin());
  return {{arrange(x, order), x.shape, order}, {begin, begin + length(axes)}};
}

Broadcast broadcast(std::string_view op, std::span<const Value> operands) {
  Shape shape;
  for (const Value& x : operands) shape = broadcast_shapes(op, shape, x.shape);

  Broadcast all{.result = {{}, shape, natural_order(shape, default_order(length(shape)))}};
  int best = 0;
  for (const Value& operand : operands) {
    const Value x = with_rank(operand, length(shape));
    const int claim = x.shape != shape ? 0 : claim_to_order(x);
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
