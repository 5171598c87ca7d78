"""Batch norms: training, eval and frozen."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import nn
from torch.distributed import ProcessGroup
from torch.nn import functional

from spotweld._fuse import calls
from spotweld._fuse.lowering.builder import HALVES, Builder, Operand, Value
from spotweld._fuse.lowering.ops.common import HEAVY, lowers, require, require_float
from spotweld._fuse.lowering.ops.formats import elementwise_order, norm_strides
from spotweld._fuse.node import Collective
from spotweld._fuse.primitives import norm
from spotweld._fuse.program import is_constant
from spotweld.graph import Tensor

_RANKS: dict[type, tuple[int, ...]] = {nn.BatchNorm1d: (2, 3), nn.BatchNorm2d: (4,), nn.BatchNorm3d: (5,)}


def per_channel(x: Value, *vectors: Value | None) -> None:
    for vector in filter(None, vectors):
        require_float(vector)
        require(vector.shape == x.shape[1:2])


def track(b: Builder, state: Value, batch: Tensor, scale: float, momentum: float | Tensor) -> None:
    """Moves a running statistic toward `batch * scale`."""
    if isinstance(momentum, Tensor):
        keep, take = b.add("sub", 1, momentum), b.add("mul", momentum, scale)
    else:
        keep, take = 1 - momentum, momentum * scale  # type: ignore[assignment]
    kept = b.add("mul", b.latest(state), keep, dtype=batch.dtype)
    b.update(state, b.add("fma", batch, take, kept, dtype=batch.dtype))


def count_batch(b: Builder, counter: Value) -> Tensor:
    require(counter.dtype == torch.int64 and counter.shape == (1,), "its counter is not one int64")
    count = b.add("add", b.latest(counter), 1, dtype=torch.int64)
    b.update(counter, count)
    return count


def _momentum(b: Builder, momentum: float | None, batches: Value | None, dtype: str) -> float | Tensor:
    """Counts the batch. Without a momentum, all batches weigh the same."""
    count = count_batch(b, batches) if batches else None
    if momentum is None and count is not None:
        return b.add("div", 1, b.add("cast", count, dtype=dtype))
    return momentum or 0.0


def _train(
    b: Builder, x: Value, gain: Operand, shift: Operand, options: norm.Options
) -> tuple[Tensor, Tensor, Tensor, float]:
    """The result, the batch's mean and variance, and the factor that makes the variance unbiased."""
    group, rows = options.group, math.prod(x.shape) // x.shape[1]
    require(group is None or isinstance(group, ProcessGroup))
    require(rows > 1 or options.allow_single or (group and group.size() > 1), "it has one value per channel")
    if group is None:
        y = b.add("batch_norm", x, gain, shift, eps=options.eps)
        return y, b.add("batch_mean", x), b.add("batch_variance", x), rows / max(rows - 1, 1)
    peers = {"ranks": group.size(), "tag": len(b.collectives), "average_gradients": bool(options.average_gradients)}
    y = b.add("sync_norm", x, gain, shift, eps=options.eps, **peers)
    mean, variance, count = (b.add("sync_statistic", y, name=name) for name in ("mean", "variance", "count"))
    b.collectives.append(Collective(group, getattr(torch, mean.dtype)))
    freedom = b.add("maximum", b.add("sub", count, 1), 1)
    return y, mean, b.add("mul", variance, b.add("div", count, freedom)), 1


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
    require_float(input, 2, 3, 4, 5)
    per_channel(input, running_mean, running_var, weight, bias)
    dtypes = {vector.dtype for vector in (running_mean, running_var, weight, bias) if vector}
    require(dtypes <= {input.dtype} or (input.dtype in HALVES and dtypes == {torch.float32}), "its types differ")
    require((running_mean is None) == (running_var is None) and (options.training or running_mean))
    require(not any(state and state.leaves for state in (running_mean, running_var)))
    require(is_constant((options.momentum, options.eps)), "its momentum or eps is not a Python number")
    require(options.eps > 0 or (options.eps == 0 and not options.training), "its eps is not positive")
    gain, shift = weight or 1, bias or 0
    if options.training:
        y, mean, variance, correction = _train(b, input, gain, shift, options)
        momentum = _momentum(b, options.momentum, batches, mean.dtype)
        if running_mean and running_var:
            track(b, running_mean, mean, 1, momentum)
            track(b, running_var, variance, correction, momentum)
    else:
        assert running_mean and running_var
        y = b.add("frozen_norm", input, gain, shift, running_mean, running_var, eps=options.eps)
    result = b.result(y, input.memory_order, input, weight, bias)
    result.strides = norm_strides(b.device, input, (weight, bias, running_mean, running_var), options)
    # The running statistics do not count: a training call may move them before backward.
    return b.save(result, input, weight)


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
    require_float(input, 2, 3, 4, 5)
    require(eps > 0, "its eps is not positive")
    require(momentum is not None)
    return normalize(b, input, weight, bias, running_mean, running_var, None, training, momentum, eps)


@lowers(torch.batch_norm, kind=HEAVY)
def torch_batch_norm(
    b: Builder,
    input: Value,
    weight: Value | None,
    bias: Value | None,
    running_mean: Value | None,
    running_var: Value | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Value:
    return batch_norm(b, input, running_mean, running_var, weight, bias, training, momentum, eps)


@lowers(calls.batch_norm_layer, kind=HEAVY)
def batch_norm_layer(b: Builder, module: nn.BatchNorm2d, x: Value, *state: Value | None) -> Value:
    require_float(x, *_RANKS[type(module)])
    require(not is_constant(module.eps) or module.eps > 0, "its eps is not positive")
    return normalize(b, x, *norm.operands(module, state))


@lowers(calls.sync_norm_layer, kind=HEAVY)
def sync_norm_layer(b: Builder, module: nn.SyncBatchNorm, x: Value, *state: Value | None) -> Value:
    require(not is_constant(module.eps) or module.eps > 0, "its eps is not positive")
    return normalize(b, x, *norm.operands(module, state, norm.sync_group(module)))


@lowers(calls.frozen_norm_layer, kind=HEAVY)
def frozen_norm_layer(b: Builder, module: nn.BatchNorm2d, x: Value, *state: Value) -> Value:
    vectors = state[:4]
    require(is_constant(module.eps), "its eps is not a Python number")
    require_float(x, 4)
    require(all(vector and not vector.leaves for vector in vectors), "its buffers require gradients")
    per_channel(x, *vectors)
    # It is written with plain arithmetic, which promotes.
    dtype = functools.reduce(torch.promote_types, (vector.dtype for vector in vectors), x.dtype)
    # The scale is worked out in the precision of the operand's statistics.
    operand = b.cast(x, dtype) if dtype == torch.float64 else x
    return b.result(b.add("frozen_norm", operand, *vectors, eps=module.eps, dtype=dtype), elementwise_order(x), x)
