"""Pooling."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional

from spotweld._fuse.lowering import layout
from spotweld._fuse.lowering.builder import Builder, Value
from spotweld._fuse.lowering.layout import Order
from spotweld._fuse.lowering.ops.common import Integers, each, lowers, lowers_by_axes, require, require_float
from spotweld._fuse.lowering.ops.formats import image_format, probe
from spotweld._fuse.program import REJECTED, Refusal
from spotweld.graph import Tensor


def _pool_window(
    axes: int, x: Value, size: Integers, stride: Integers | None, padding: Integers, ceil_mode: bool
) -> dict[str, Any]:
    require_float(x, 2 + axes)
    size, padding = each(size, axes), each(padding, axes)
    stride = size if stride in (None, (), []) else each(stride, axes)
    require(min(*size, *stride) > 0 and all(0 <= p <= n // 2 for p, n in zip(padding, size, strict=True)))
    return {"size": size, "stride": stride, "padding": padding, "ceil_mode": bool(ceil_mode)}


def _as_pooled(b: Builder, x: Value, for_volumes: Callable[..., Any]) -> tuple[Tensor, Order]:
    """The operand in the type of the result, and the result's memory order."""
    require(x.rank > 3 or x.memory_order == layout.row_major(3), "its operand is transposed")
    try:
        dtype, memory = probe(b, x, for_volumes, 2) if x.rank == 5 else (x.dtype, image_format(x))
    except NotImplementedError:
        raise Refusal(REJECTED) from None
    return b.cast(x, dtype), memory


def _image_mean(b: Builder, x: Tensor) -> Tensor:
    total = b.add("sum", x, axes=tuple(range(2, len(x.shape))))
    return b.add("copy", b.add("mul", total, 1 / math.prod(x.shape[2:])), dtype=x.dtype)


@lowers_by_axes(functional.max_pool1d, functional.max_pool2d, functional.max_pool3d)
@lowers_by_axes(torch.max_pool1d, torch.max_pool2d, torch.max_pool3d)
def max_pool(
    axes: int,
    b: Builder,
    input: Value,
    kernel_size: Integers,
    stride: Integers | None = None,
    padding: Integers = 0,
    dilation: Integers = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Value:
    window = _pool_window(axes, input, kernel_size, stride, padding, ceil_mode)
    require(math.prod(window["size"]) < 256, "its window has more than 255 elements")
    x, memory = _as_pooled(b, input, functional.max_pool3d)
    return b.result(b.add("max_pool", x, dilation=each(dilation, axes), propagate_nan=True, **window), memory, input)


@lowers_by_axes(functional.avg_pool1d, functional.avg_pool2d, functional.avg_pool3d)
def avg_pool(
    axes: int,
    b: Builder,
    input: Value,
    kernel_size: Integers,
    stride: Integers | None = None,
    padding: Integers = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    require(divisor_override is None, "it has a divisor of its own")
    window = _pool_window(axes, input, kernel_size, stride, padding, ceil_mode)
    require(axes < 3 or all(map(operator.le, window["size"], input.shape[2:])))
    x, memory = _as_pooled(b, input, functional.avg_pool3d)
    return b.result(_average(b, x, window, bool(count_include_pad)), memory, input)


def _average(b: Builder, x: Tensor, window: dict[str, Any], count_padding: bool) -> Tensor:
    whole = window["size"] == x.shape[2:] and not any(window["padding"])
    return _image_mean(b, x) if whole else b.add("avg_pool", x, count_padding=count_padding, **window)


@lowers_by_axes(functional.adaptive_avg_pool1d, functional.adaptive_avg_pool2d, functional.adaptive_avg_pool3d)
def adaptive_avg_pool(axes: int, b: Builder, input: Value, output_size: int | Sequence[int | None]) -> Value:
    require_float(input, 2 + axes)
    wanted = output_size if isinstance(output_size, Sequence) else [output_size] * axes
    require(len(wanted) == axes and (axes > 1 or None not in wanted))
    sizes = [(old, old if new is None else new) for old, new in zip(input.shape[2:], wanted, strict=True)]
    require(all(type(new) is int and new > 0 for _, new in sizes), "its output size is not positive")
    x, memory = _as_pooled(b, input, functional.adaptive_avg_pool3d)
    if all(new == 1 for _, new in sizes):  # PyTorch takes a mean, and restores the format.
        memory = image_format(input)
    if all(old % new == 0 for old, new in sizes):
        y = _average(b, x, _pool_window(axes, input, [old // new for old, new in sizes], None, 0, False), True)
    else:
        y = b.add("interpolate", x, size=[new for _, new in sizes], mode="area", align_corners=False)
    return b.result(y, memory, input)


@lowers(torch.mean, torch.Tensor.mean)
def mean(b: Builder, input: Value, dim: Integers = (), keepdim: bool = False) -> Value:
    require_float(input, 4, 5)
    given = dim if isinstance(dim, Sequence) else [dim]
    axes = sorted(axis + input.rank * (axis < 0) for axis in given if type(axis) is int)
    require(len(axes) == len(given) and axes == list(range(2, input.rank)), "it is not over all of an image's pixels")
    y = _image_mean(b, b.read(input))
    y = y if keepdim else b.add("reshape", y, shape=input.shape[:2])
    return b.result(y, layout.row_major(len(y.shape)), input)
