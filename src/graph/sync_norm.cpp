#include "graph/sync_norm.hpp"

#include "base/check.hpp"
#include "graph/norm.hpp"

namespace spotweld {
namespace {

/// Gives ranks by vectors by channels. A rank that runs the norm in PyTorch sends the same message.
Tensor all_gather(const std::vector<Tensor>& vectors, const Peers& peers) {
  Graph& graph = *vectors[0].graph;
  const Tensor row = graph.index({length(vectors), channels(vectors[0]->shape)}, 0);
  Tensor message = vectors[0];
  for (int i = 1; i < length(vectors); ++i) message = select(less_equal(graph.constant(i), row), vectors[i], message);
  return graph.add(Op::AllGather, {message}, {peers.ranks, message->shape[0], message->shape[1]}, message->dtype,
                   peers);
}

/// The sum over the ranks of `term(sent)`, where `sent(i)` is a rank's vector number i. Every rank adds in one order.
template <class Summand>
Tensor sum_ranks(Tensor gathered, Summand term) {
  // Written out, the sum is part of the kernel that uses it. A reduction takes two launches of its own.
  constexpr int64_t kMaxWrittenOut = 8;
  const int64_t ranks = gathered->shape[0];
  const int64_t width = channels(gathered->shape);
  if (ranks > kMaxWrittenOut) {
    return sum_rows(term([&](int i) { return gather(gathered, {ranks, width}, {{{1, 0}}, {{0, 0}, i}, {{0, 1}}}); }));
  }
  Tensor total;
  for (int64_t rank = 0; rank < ranks; ++rank) {
    const Tensor one = term([&](int i) { return gather(gathered, {width}, {{{0}, rank}, {{0}, i}, {{1}}}); });
    total = total ? total + one : one;
  }
  return total;
}

}  // namespace

Tensor sync_norm(Tensor x, Tensor gain, Tensor bias, double eps, const Peers& peers) {
  check(peers.ranks > 0, "sync_norm: expected at least one rank, got {}", peers.ranks);
  const Tensor alone = batch_norm(x, gain, bias, eps);
  const Moments own{alone.arg(3), alone.arg(4)};
  x = alone.arg(0);
  const Tensor own_count = x.graph->constant(static_cast<double>(rows(x->shape)), own.mean->dtype, own.mean->shape);
  const Tensor gathered = all_gather({own_count, own.mean, own.variance}, peers);

  const Tensor count = sum_ranks(gathered, [](auto sent) { return sent(0); });
  const Tensor mean = sum_ranks(gathered, [](auto sent) { return sent(0) * sent(1); }) / count;
  // About the merged mean, so that nothing cancels.
  const Tensor squares = sum_ranks(gathered, [&](auto sent) {
    const Tensor distance = sent(1) - mean;
    return sent(0) * pointwise(Op::Fma, {distance, distance, sent(2)});
  });
  const Tensor variance = squares / count;
  const std::vector<Tensor> args{x, alone.arg(1), alone.arg(2), mean, variance, count, gathered};
  return x.graph->add(Op::SyncNorm, args, x->shape, x->dtype, to_number(eps));
}

std::vector<Tensor> sync_norm_gradients(Tensor norm, Tensor g) {
  Peers peers = norm.arg(6)->as<Peers>();
  peers.backward = true;
  const NormSums own = norm_sums(norm, g);
  const Tensor gathered = all_gather({own.dgain, own.dbias}, peers);
  const NormSums all{sum_ranks(gathered, [](auto sent) { return sent(0); }),
                     sum_ranks(gathered, [](auto sent) { return sent(1); })};
  const Tensor dx = norm_input_gradient(norm, g, all, g.graph->constant(-1) / norm.arg(5));
  if (!peers.average_gradients) return {dx, own.dgain, own.dbias};
  return {dx, all.dgain * (1.0 / peers.ranks), all.dbias * (1.0 / peers.ranks)};
}

}  // namespace spotweld
