#include "base/check.hpp"
#include "graph/gradient_rules.hpp"
#include "graph/ops.hpp"

namespace spotweld {
namespace {

Term make_term(Tensor x, const Window& window, bool transposed, int64_t groups, bool tf32) {
  return {.window = is_identity(window) ? Window{} : window,
          .transposed = transposed,
          .groups = groups,
          .tf32 = tf32 && x->dtype == DType::Float32};
}

Tensor contract(Tensor x, Tensor w, const Term& term, const Shape& shape) {
  if (x->dtype != DType::Int8) return x.graph->add(Op::Conv, {x, w}, shape, arithmetic(x->dtype), std::vector{term});
  if (taps(term.window) * channels(x->shape) / term.groups >= kInt32Overflows) {
    return cast(contract(cast(x, DType::Float64), cast(w, DType::Float64), term, shape), DType::Int32);
  }
  return x.graph->add(Op::Conv, {x, w}, shape, DType::Int32, std::vector{term});
}

/// How a tensor will probably lie in memory, judging by its last few views.
Strides likely_strides(Tensor x, int depth = 8) {
  if (x->op == Op::Input) return x->as<InputInfo>().strides;
  if (!is_view(x->op) || depth == 0) return dense_strides(x->shape);
  const Strides source = likely_strides(x.arg(0), depth - 1);
  if (x->op == Op::Reshape) return reshape_strides(x.arg(0)->shape, source, x->shape).value_or(dense_strides(x->shape));
  Strides strides(x.rank());
  for (int from = 0; from < length(source); ++from) {
    for (int to = 0; to < x.rank(); ++to) {
      if (x->shape[to] > 1) strides[to] += x->as<IndexMap>()[from].steps[to] * source[from];
    }
  }
  return strides;
}

Tensor transpose_matrices(Tensor x) {
  Axes axes = AxisRange{0, x.rank()}.axes();
  std::swap(axes.end()[-1], axes.end()[-2]);
  return transpose(x, axes);
}

Tensor filter_gradient(Tensor x, Tensor dy, const Term& term, const Shape& shape) {
  if (term.batches == 1) return wgrad(x, dy, term.window, shape, term.groups, term.tf32);
  const auto stack = [&](Tensor t) {
    return reshape(t, {term.batches, rows(t->shape) / term.batches, channels(t->shape)});
  };
  return reshape(matmul(transpose_matrices(stack(dy)), stack(x), term.tf32), shape);
}

}  // namespace

Tensor conv(Tensor x, Tensor w, const Window& window, int64_t groups, bool tf32) {
  return contract(x, w, make_term(x, window, false, groups, tf32),
                  with_channels(slide("conv", x->shape, window), w->shape[0]));
}

Tensor dgrad(Tensor dy, Tensor w, const Window& window, const Shape& shape, int64_t groups, bool tf32) {
  return contract(dy, w, make_term(dy, window, true, groups, tf32), shape);
}

Tensor wgrad(Tensor x, Tensor dy, const Window& window, const Shape& shape, int64_t groups, bool tf32) {
  // wgmma cannot sum 8-bit operands along their pixels, and fp16 holds all their values.
  const DType dtype = is_quantized(x->dtype) ? DType::Float16 : x->dtype;
  return x.graph->add(Op::Wgrad, {cast(x, dtype), cast(dy, dtype)}, shape, accumulator(dtype),
                      make_term(x, window, false, groups, tf32));
}

Tensor matmul(Tensor a, Tensor b, bool tf32) {
  check(a.rank() >= 2 && b.rank() >= 2 && a->shape.back() == b->shape.end()[-2],
        "matmul: expected shapes ...,M,K and ...,K,N, got {} and {}", a->shape, b->shape);
  const auto stack_of = [](Tensor x) { return Shape(x->shape.begin(), x->shape.end() - 2); };
  const auto with_stack = [](Tensor x, Shape stack) {
    stack.insert(stack.end(), x->shape.end() - 2, x->shape.end());
    return stack;
  };
  const Shape stack = broadcast_shapes("matmul", stack_of(a), stack_of(b));
  const Shape shape = with_channels(with_stack(a, stack), channels(b->shape));
  // Behind b's last axis of its own, a's matrices share one filter: they are just more rows.
  Shape filters = stack;
  for (int back = 1; back <= length(stack) && (back > b.rank() - 2 || b->shape.end()[-2 - back] == 1); ++back) {
    filters.end()[-back] = 1;
  }
  for (const Shape& checked : {shape, with_stack(a, stack), with_stack(b, filters)}) check_shape("matmul", checked);

  // Read b the way that it lies.
  const bool by_columns = likely_strides(b).end()[-2] == 1;
  Tensor w = by_columns ? transpose_matrices(b) : b;
  if (elements(filters) > elements(stack_of(b))) w = broadcast_to(w, with_stack(w, filters));
  Term term = make_term(a, {}, !by_columns, 1, tf32);
  term.batches = elements(filters);
  return contract(broadcast_to(a, with_stack(a, stack)), reshape(w, {rows(w->shape), channels(w->shape)}), term, shape);
}

Tensor join(const std::vector<Tensor>& convs) {
  std::vector<Tensor> args;
  std::vector<Term> terms;
  for (const Tensor conv : convs) {
    for (int i = 0; i < length(conv->args); ++i) args.push_back(conv.arg(i));
    for (const Term& term : conv->as<std::vector<Term>>()) terms.push_back(term);
  }
  return convs[0].graph->add(Op::Conv, args, convs[0]->shape, convs[0]->dtype, terms);
}

Gradients contraction_gradients(Tensor y, Tensor g) {
  if (y->op == Op::Wgrad) {
    const Term& term = y->term();
    const Tensor x = y.arg(0);
    const Tensor filter = retype(g, x->dtype);
    return {dgrad(y.arg(1), filter, term.window, x->shape, term.groups, term.tf32),
            conv(x, filter, term.window, term.groups, term.tf32)};
  }
  Gradients gradients;
  for (const Term& term : y->as<std::vector<Term>>()) {
    // FP8 operands meet a gradient of fp32.
    const Tensor x = cast(y.arg(length(gradients)), g->dtype);
    const Tensor w = cast(y.arg(length(gradients) + 1), g->dtype);
    const Tensor dw = term.transposed ? filter_gradient(g, x, term, w->shape) : filter_gradient(x, g, term, w->shape);
    Term reverse = term;
    reverse.transposed = !term.transposed;
    gradients.insert(gradients.end(), {contract(g, w, reverse, x->shape), dw});
  }
  return gradients;
}

}  // namespace spotweld
