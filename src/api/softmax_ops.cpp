// Softmax, and attention.
#include "api/ops.hpp"
#include "base/check.hpp"

namespace spotweld::api {

Value lower_softmax(const Call& call) {
  const Value& given = call.x[0];
  check(is_float(given.dtype()), "softmax: x must be floating, got {}", name(given.dtype()));
  const auto [x, axes] = with_neighbours(given, {read_axis("softmax", call.record.integer("axis"), given.shape)});
  const DType dtype = arithmetic(x.dtype());
  return x.with(softmax(retype(x.tensor, dtype), axes.begin, read_dtype(call.record).value_or(dtype)));
}

Value lower_attention(const Call& call) {
  const Shape& q = call.x[0].shape;
  const Shape& k = call.x[1].shape;
  const Shape& v = call.x[2].shape;
  check(q.size() >= 2 && k.size() == q.size() && std::equal(q.begin(), q.end() - 2, k.begin()) &&
            k.back() == q.back() && with_channels(k, channels(v)) == v,
        "attention: expected shapes ...,L,D and ...,S,D and ...,S,E, got {}, {} and {}", q, k, v);
  // Bounds the ops that its chunks take.
  check(q.end()[-2] <= int64_t{1} << 22, "attention: expected at most 2^22 queries, got {}", q.end()[-2]);
  const DType dtype = call.x[0].dtype();
  const Order order = row_major(length(q));
  const auto matrices = [&](const Value& x) {
    check(x.dtype() == dtype && is_float(dtype) && !is_fp8(dtype),
          "attention: expected one floating type of 16 bits or more, got {}, {} and {}", name(dtype),
          name(call.x[1].dtype()), name(call.x[2].dtype()));
    return reshape(arrange(x, order), {product(q, 0, length(q) - 2), x.shape.end()[-2], x.shape.back()});
  };
  const core::Tensor queries = matrices(call.x[0]);
  const core::Tensor keys = matrices(call.x[1]);
  const core::Tensor y = attention(queries, keys, matrices(call.x[2]), call.record.number("scale"));
  return from_core(reshape(y, with_channels(q, v.back())), order);
}

}  // namespace spotweld::api
