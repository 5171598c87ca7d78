"""Norms that take their statistics within each sample: group, instance, layer and RMS norms."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch.nn import functional

from spotweld._fuse.lowering import layout
from spotweld._fuse.lowering.builder import Builder, Value
from spotweld._fuse.lowering.layout import Order
from spotweld._fuse.lowering.ops.common import HEAVY, lowers, require, require_float, require_number
from spotweld._fuse.lowering.ops.formats import elementwise_order, image_format, is_dense, rehearse
from spotweld._fuse.lowering.ops.norms import per_channel, track


def _require_eps(eps: float) -> None:
    require_number(eps)
    require(eps >= 0, "its eps is negative")


def _save(b: Builder, result: Value, *operands: Value | None) -> Value:
    """PyTorch saves a copy of one that autocast widens."""
    return b.save(result, *[x for x in operands if x and (x.dtype == result.dtype or not b.widens)])


def _if_dense(x: Value | None, order: Order) -> Value | None:
    """Group and instance norms first copy any other, and save that."""
    return x if x and is_dense(x, order) else None


def _one_group(x: torch.Tensor, weight: torch.Tensor | None, bias: torch.Tensor | None) -> torch.Tensor:
    return torch.group_norm(x, 1, weight, bias)


@lowers(functional.group_norm, torch.group_norm, kind=HEAVY)
def group_norm(
    b: Builder,
    input: Value,
    num_groups: int,
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Value:
    require_float(input, 2, 3, 4, 5)
    per_channel(input, weight, bias)
    _require_eps(eps)
    require(type(num_groups) is int and num_groups > 0 and input.shape[1] % num_groups == 0)
    require(math.prod(input.shape) > num_groups, "it has one value per group")
    dtype, order = rehearse(b, _one_group, input, image_format(input), weight, bias)
    y = b.add("group_norm", input, weight or 1, bias or 0, groups=num_groups, eps=eps, dtype=dtype)
    return _save(b, b.result(y, order, input, weight, bias), _if_dense(input, order), _if_dense(weight, (0,)))


@lowers(functional.instance_norm, kind=HEAVY)
def instance_norm(
    b: Builder,
    input: Value,
    running_mean: Value | None = None,
    running_var: Value | None = None,
    weight: Value | None = None,
    bias: Value | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Value:
    require_float(input, 3, 4, 5)
    per_channel(input, running_mean, running_var, weight, bias)
    _require_eps(eps)
    require_number(momentum)
    require((running_mean is None) == (running_var is None) and (use_input_stats or running_mean))
    require(not any(state and state.leaves for state in (running_mean, running_var)))
    pixels = math.prod(input.shape[2:])
    require(pixels > 1 or not use_input_stats, "it has one value per channel")
    state = running_mean, running_var, weight, bias
    dtype, order = rehearse(b, functional.instance_norm, input, image_format(input), *state, bool(use_input_stats))
    gain, shift = weight or 1, bias or 0
    if use_input_stats:
        y = b.add("group_norm", input, gain, shift, groups=input.shape[1], eps=eps, dtype=dtype)
        for running, name, factor in ((running_mean, "mean", 1), (running_var, "variance", pixels / (pixels - 1))):
            if running:
                total = b.add("sum", b.add("group_statistic", y, name=name), axes=[0])
                track(b, running, b.add("reshape", total, shape=running.shape), factor / input.shape[0], momentum)
    else:
        assert running_mean and running_var
        y = b.add("frozen_norm", input, gain, shift, running_mean, running_var, eps=eps, dtype=dtype)
    return _save(b, b.result(y, order, input, weight, bias), _if_dense(input, order))


@lowers(torch.instance_norm, kind=HEAVY)
def torch_instance_norm(
    b: Builder,
    input: Value,
    weight: Value | None,
    bias: Value | None,
    running_mean: Value | None,
    running_var: Value | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Value:
    return instance_norm(b, input, running_mean, running_var, weight, bias, use_input_stats, momentum, eps)


def _last_axes(x: Value, shape: Sequence[int], *parameters: Value | None) -> list[int]:
    require_float(x)
    require(isinstance(shape, (list, tuple)) and shape and tuple(shape) == x.shape[-len(shape) :])
    for parameter in filter(None, parameters):
        require_float(parameter)
        require(parameter.shape == tuple(shape))
    return list(range(x.rank - len(shape), x.rank))


def _layer_norm(x: torch.Tensor, axes: int, weight: torch.Tensor | None, bias: torch.Tensor | None) -> torch.Tensor:
    return torch.layer_norm(x, x.shape[-axes:], weight, bias)


@lowers(functional.layer_norm, torch.layer_norm, kind=HEAVY)
def layer_norm(
    b: Builder,
    input: Value,
    normalized_shape: Sequence[int],
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Value:
    axes = _last_axes(input, normalized_shape, weight, bias)
    _require_eps(eps)
    dtype, order = rehearse(b, _layer_norm, input, layout.row_major(input.rank), len(axes), weight, bias)
    y = b.add("layer_norm", input, weight or 1, bias or 0, axes=axes, eps=eps, dtype=dtype)
    return _save(b, b.result(y, order, input, weight, bias), input, weight)


def _rms_norm(x: torch.Tensor, axes: int, weight: torch.Tensor | None) -> torch.Tensor:
    return torch.rms_norm(x, x.shape[-axes:], weight)


@lowers(functional.rms_norm, torch.rms_norm, kind=HEAVY)
def rms_norm(
    b: Builder, input: Value, normalized_shape: Sequence[int], weight: Value | None = None, eps: float | None = None
) -> Value:
    axes = _last_axes(input, normalized_shape, weight)
    if eps is None:
        eps = torch.finfo(torch.promote_types(input.dtype, torch.float32)).eps
    _require_eps(eps)
    dtype, order = rehearse(b, _rms_norm, input, elementwise_order(input), len(axes), weight)
    y = b.add("rms_norm", input, weight or 1, axes=axes, eps=eps, dtype=dtype)
    return b.result(y, order, input, weight)  # Which tensors PyTorch saves depends on its kernel.


@lowers(functional.normalize)
def unit_vectors(
    b: Builder, input: Value, p: float = 2.0, dim: int = 1, eps: float = 1e-12, out: Value | None = None
) -> Value:
    require_float(input)
    require_number(p, eps)
    require(p == 2 and type(dim) is int and out is None, "it is not by the Euclidean norm along one axis")
    require(1e-18 <= eps <= 1e18, "the square of its eps is out of range")
    dtype, order = rehearse(b, functional.normalize, input, elementwise_order(input), p, dim)
    wide = torch.promote_types(input.dtype, torch.float32)
    squares = b.add("sum", b.add("mul", input, input, dtype=wide), axes=[dim])
    # The bound comes before the root, whose slope at 0 is infinite.
    y = b.add("mul", input, b.add("rsqrt", b.add("clamp", squares, eps * eps, math.inf)), dtype=dtype)
    return b.save(b.result(y, order, input), input)
