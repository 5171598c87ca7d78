"""Batch norms: training, eval and frozen."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from spotweld import _core
from spotweld._fuse import calls, layout, norm
from spotweld._fuse.builder import HALVES, Builder, Value, core_type
from spotweld._fuse.ops.common import (
    HEAVY,
    IMAGE,
    elementwise_order,
    image_format,
    lowers,
    require,
    require_float,
)
from spotweld._fuse.program import is_constant


def _per_channel(x: Value, *vectors: Value | None) -> None:
    for vector in filter(None, vectors):
        require_float(vector)
        require(vector.shape == x.shape[1:2])


def _track(b: Builder, state: Value, batch: _core.Tensor, scale: float, momentum: float | _core.Tensor) -> None:
    """Moves a running statistic toward `batch * scale`."""
    constant = b.graph.constant

    def apply(op: str, *args: _core.Tensor) -> _core.Tensor:
        return _core.pointwise(op, args, batch.dtype)

    if isinstance(momentum, _core.Tensor):
        keep, take = apply("sub", constant(1), momentum), apply("mul", momentum, constant(scale))
    else:
        keep, take = constant(1 - momentum), constant(momentum * scale)
    b.update(state, apply("fma", batch, take, apply("mul", b.latest(state), keep)))


def count_batch(b: Builder, counter: Value) -> _core.Tensor:
    require(counter.dtype == torch.int64 and counter.shape == (1,), "its counter is not one int64")
    count = _core.pointwise("add", [b.latest(counter), b.graph.constant(1)], "int64")
    b.update(counter, count)
    return count


def _momentum(b: Builder, momentum: float | None, batches: Value | None, dtype: str) -> float | _core.Tensor:
    """Counts the batch. Without a momentum, all batches weigh the same."""
    count = count_batch(b, batches) if batches else None
    if momentum is None and count is not None:
        return _core.pointwise("div", [b.graph.constant(1), _core.cast(count, dtype)], dtype)
    return momentum or 0.0


@lowers(norm.normalize, kind=HEAVY)
def normalize(
    b: Builder,
    input: Value,
    weight: Value | None,
    bias: Value | None,
    running_mean: Value | None,
    running_var: Value | None,
    batches: Value | None,
    *settings: Any,
) -> Value:
    options = norm.Options(*settings)
    require_float(input, 2, 3, 4)
    _per_channel(input, running_mean, running_var, weight, bias)
    dtypes = {vector.dtype for vector in (running_mean, running_var, weight, bias) if vector}
    require(dtypes <= {input.dtype} or (input.dtype in HALVES and dtypes == {torch.float32}), "its types differ")
    require((running_mean is None) == (running_var is None) and (options.training or running_mean))
    require(not any(state and state.leaves for state in (running_mean, running_var)))
    require(is_constant((options.momentum, options.eps)), "its momentum or eps is not a Python number")
    require(options.eps > 0 or (options.eps == 0 and not options.training), "its eps is not positive")
    require(options.group is None, "it is over a group of ranks")
    order = layout.channels_last(input.rank)
    x = b.read(input, order)
    gain, shift = (b.read(vector) if vector else None for vector in (weight, bias))
    if options.training:
        count = math.prod(input.shape) // input.shape[1]
        require(count > 1 or options.allow_single, "it has one value per channel")
        y, mean, variance = _core.batch_norm(x, gain, shift, options.eps)
        momentum = _momentum(b, options.momentum, batches, mean.dtype)
        if running_mean and running_var:
            _track(b, running_mean, mean, 1, momentum)
            _track(b, running_var, variance, count / max(count - 1, 1), momentum)
    else:
        assert running_mean and running_var
        y = _core.frozen_norm(x, gain, shift, b.read(running_mean), b.read(running_var), options.eps)
    return b.result(y, order, image_format(input), input.dtype, input, weight, bias)


@lowers(functional.batch_norm, kind=HEAVY)
def batch_norm(
    b: Builder,
    input: Value,
    running_mean: Value | None,
    running_var: Value | None,
    weight: Value | None = None,
    bias: Value | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Value:
    require(eps > 0, "its eps is not positive")
    require(momentum is not None)
    return normalize(b, input, weight, bias, running_mean, running_var, None, training, momentum, eps)


@lowers(calls.batch_norm_layer, kind=HEAVY)
def batch_norm_layer(b: Builder, module: nn.BatchNorm2d, x: Value, *state: Value | None) -> Value:
    require_float(x, *((4,) if type(module) is nn.BatchNorm2d else (2, 3)))
    require(not is_constant(module.eps) or module.eps > 0, "its eps is not positive")
    return normalize(b, x, *norm.operands(module, state))


@lowers(calls.frozen_norm_layer, kind=HEAVY)
def frozen_norm_layer(b: Builder, module: nn.BatchNorm2d, x: Value, *state: Value) -> Value:
    vectors = state[:4]
    require(is_constant(module.eps), "its eps is not a Python number")
    require_float(x, 4)
    require(all(vector and not vector.leaves for vector in vectors), "its buffers require gradients")
    _per_channel(x, *vectors)
    gain, shift, mean, variance = map(b.read, vectors)
    # It is written with plain arithmetic, which promotes. Under autocast only the plan's outputs need the wide type.
    dtype = functools.reduce(torch.promote_types, (vector.dtype for vector in vectors), x.dtype)
    tensor = b.read(x, IMAGE)
    if dtype != x.dtype and not (b.autocast and dtype == torch.float32):
        tensor = _core.cast(tensor, core_type(dtype))
    y = _core.frozen_norm(tensor, gain, shift, mean, variance, module.eps)
    return b.result(y, IMAGE, elementwise_order(x), dtype, x)
