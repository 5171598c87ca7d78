"""Batch norms: training, eval and frozen."""

from __future__ import annotations

import functools
import math

import torch
from torch import nn
from torch.nn import functional

from spotweld import _core
from spotweld._fuse import calls, layout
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


@lowers(functional.batch_norm, kind=HEAVY)
def batch_norm(
    b: Builder,
    input: Value,
    running_mean: Value | None,
    running_var: Value | None,
    weight: Value | None = None,
    bias: Value | None = None,
    training: bool = False,
    momentum: float | _core.Tensor = 0.1,
    eps: float = 1e-5,
) -> Value:
    require_float(input, 2, 3, 4)
    _per_channel(input, running_mean, running_var, weight, bias)
    dtypes = {vector.dtype for vector in (running_mean, running_var, weight, bias) if vector}
    require(dtypes <= {input.dtype} or (input.dtype in HALVES and dtypes == {torch.float32}), "its types differ")
    require((running_mean is None) == (running_var is None) and (training or running_mean))
    require(not any(state and state.leaves for state in (running_mean, running_var)))
    require(eps > 0, "its eps is not positive")
    order = layout.channels_last(input.rank)
    x = b.read(input, order)
    gain, shift = (b.read(vector) if vector else None for vector in (weight, bias))
    if training:
        count = math.prod(input.shape) // input.shape[1]
        require(count > 1, "it has one value per channel")
        y, mean, variance = _core.batch_norm(x, gain, shift, eps)
        if running_mean and running_var:
            _track(b, running_mean, mean, 1, momentum)
            _track(b, running_var, variance, count / (count - 1), momentum)
    else:
        assert running_mean and running_var
        y = _core.frozen_norm(x, gain, shift, b.read(running_mean), b.read(running_var), eps)
    return b.result(y, order, image_format(input), input.dtype, input, weight, bias)


@lowers(calls.batch_norm_layer, kind=HEAVY)
def batch_norm_layer(b: Builder, module: nn.BatchNorm2d, x: Value, *state: Value | None) -> Value:
    weight, bias, mean, variance, batches = state
    require_float(x, *((4,) if type(module) is nn.BatchNorm2d else (2, 3)))
    require(is_constant((module.momentum, module.eps)), "its momentum or eps is not a Python number")
    momentum: float | _core.Tensor = module.momentum or 0.0
    if module.training and not module.track_running_stats:
        mean = variance = None
    elif module.training and batches:
        count = count_batch(b, batches)
        if module.momentum is None:
            wide = core_type(torch.promote_types(x.dtype, torch.float32))
            momentum = _core.pointwise("div", [b.graph.constant(1), _core.cast(count, wide)], wide)
    training = module.training or (mean is None and variance is None)
    return batch_norm(b, x, mean, variance, weight, bias, training, momentum, module.eps)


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
