#include "graph/attention.hpp"

namespace spotweld {
namespace {

/// Attention holds the scores of so many queries at a time. They are enough rows to fill a GPU.
constexpr int64_t kQueries = 2048;

Tensor flipped(Tensor matrices) { return transpose(matrices, {0, 2, 1}); }

/// Equal nodes are built once, so only a mark makes a product of x be computed again.
Tensor marked(Tensor x, int mark) { return x.graph->add(Op::Copy, {x}, x->shape, x->dtype, to_number(-mark)); }

/// Some of the queries of an attention, against all its keys. Forward has the queries as its columns, which the
/// products' epilogues can reduce.
class Chunk {
 public:
  Chunk(Tensor attention, int64_t begin) : attention_(attention), begin_(begin) {
    constexpr int64_t kManyKeys = 1024;  // From here on, a second product is cheaper than storing the scores.
    const Tensor q = of(attention.arg(0));
    const Tensor k = attention.arg(1);
    top_ = reduce(Reduce::Max, scores(k, q), {1}, /*keep=*/true);
    weights_ = pointwise(Op::Exp, {scores(k, k->shape[1] >= kManyKeys ? marked(q, 2) : q) - top_}, attention->dtype);
    total_ = reduce(Reduce::Sum, weights_, {1}, /*keep=*/true);
  }

  /// Its rows of a tensor that has one for each query.
  [[nodiscard]] Tensor of(Tensor all) const {
    return slice(all, 1, begin_, std::min(begin_ + kQueries, all->shape[1]));
  }

  [[nodiscard]] Tensor flipped_result() const {
    return pointwise(Op::Div, {matmul(flipped(attention_.arg(2)), weights_), total_}, attention_->dtype);
  }

  /// The softmax, computed again, with a row for each query.
  [[nodiscard]] Tensor probabilities() const {
    const Tensor own = scores(marked(of(attention_.arg(0)), 1), attention_.arg(1));
    return pointwise(Op::Exp, {own - flipped(top_ + pointwise(Op::Log, {total_}))}, attention_->dtype);
  }

 private:
  /// The product itself is wide, so that it is never rounded.
  [[nodiscard]] Tensor scores(Tensor rows, Tensor columns) const {
    const Tensor narrow = matmul(rows, flipped(columns));
    return rows.graph->add(Op::Conv, {narrow.arg(0), narrow.arg(1)}, narrow->shape, accumulator(rows->dtype),
                           narrow->attribute) *
           attention_->number();
  }

  Tensor attention_;
  int64_t begin_;
  Tensor top_;
  Tensor weights_;  ///< Not yet divided by their total.
  Tensor total_;
};

/// The planner would put a chunk's products off until they are used, and so keep the scores of all chunks.
Tensor at_once(Tensor x, Tensor attention) { return attention->shape[1] > kQueries ? stored(x) : x; }

}  // namespace

Tensor attention(Tensor q, Tensor k, Tensor v, double scale) {
  return q.graph->add(Op::Attention, {q, k, v}, with_channels(q->shape, channels(v->shape)), q->dtype,
                      to_number(scale));
}

Tensor decompose_attention(Tensor y) {
  std::vector<Tensor> pieces;
  for (int64_t begin = 0; begin < y->shape[1]; begin += kQueries)
    pieces.push_back(at_once(Chunk(y, begin).flipped_result(), y));
  return flipped(concat(pieces, 2));
}

std::vector<Tensor> attention_gradients(Tensor y, Tensor g) {
  const DType wide = accumulator(y->dtype);
  g = stored(g);
  const Tensor means = reduce(Reduce::Sum, pointwise(Op::Mul, {g, y}, wide), {2}, /*keep=*/true);
  std::vector<Tensor> dq;
  // These two are summed as their transposes, so that only small operands need to be transposed.
  Tensor dk;
  Tensor dv;
  for (int64_t begin = 0; begin < y->shape[1]; begin += kQueries) {
    const auto add = [&](Tensor& total, Tensor part) {
      const DType dtype = begin + kQueries < y->shape[1] ? wide : y->dtype;
      total = at_once(total ? pointwise(Op::Add, {total, part}, dtype) : retype(part, dtype), y);
    };
    const Chunk chunk(y, begin);
    const Tensor p = chunk.probabilities();
    add(dv, matmul(flipped(chunk.of(g)), p));
    const Tensor centred = matmul(chunk.of(g), flipped(y.arg(2))) - chunk.of(means);
    const Tensor dscores = pointwise(Op::Mul, {centred * y->number(), p}, y->dtype);
    add(dk, matmul(flipped(chunk.of(y.arg(0))), dscores));
    dq.push_back(at_once(matmul(dscores, y.arg(1)), y));
  }
  return {concat(dq, 1), flipped(dk), flipped(dv)};
}

}  // namespace spotweld
