"""Pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from spotweld import graph
from spotweld._fuse.lowering import layout
from spotweld._fuse.lowering.builder import Builder, Value
from spotweld._fuse.lowering.ops.common import Pair, lowers, pair, require, require_float
from spotweld._fuse.lowering.ops.formats import image_format


def _pool_window(x: Value, size: Pair, stride: Pair | None, padding: Pair, ceil_mode: bool) -> dict[str, object]:
    require_float(x, 4)
    size, padding = pair(size), pair(padding)
    stride = size if stride in (None, (), []) else pair(stride)
    require(min(*size, *stride) > 0 and all(0 <= p <= n // 2 for p, n in zip(padding, size, strict=True)))
    return {"size": size, "stride": stride, "padding": padding, "ceil_mode": bool(ceil_mode)}


def _image_mean(b: Builder, x: Value) -> graph.Tensor:
    return b.add("copy", b.add("mul", b.add("sum", x, axes=(2, 3)), 1 / math.prod(x.shape[2:])), dtype=x.dtype)


@lowers(functional.max_pool2d, torch.max_pool2d)
def max_pool2d(
    b: Builder,
    input: Value,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    dilation: Pair = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Value:
    window = _pool_window(input, kernel_size, stride, padding, ceil_mode)
    require(math.prod(pair(kernel_size)) < 256, "its window has more than 255 elements")
    y = b.add("max_pool", input, dilation=pair(dilation), propagate_nan=True, **window)
    return b.result(y, image_format(input), input)


@lowers(functional.avg_pool2d)
def avg_pool2d(
    b: Builder,
    input: Value,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    require(divisor_override is None, "it has a divisor of its own")
    window = _pool_window(input, kernel_size, stride, padding, ceil_mode)
    whole = pair(kernel_size) == input.shape[2:] and pair(padding) == (0, 0)
    y = _image_mean(b, input) if whole else b.add("avg_pool", input, count_padding=bool(count_include_pad), **window)
    return b.result(y, image_format(input), input)


@lowers(functional.adaptive_avg_pool2d)
def adaptive_avg_pool2d(b: Builder, input: Value, output_size: int | Sequence[int | None]) -> Value:
    require_float(input, 4)
    wanted = output_size if isinstance(output_size, Sequence) else (output_size, output_size)
    require(len(wanted) == 2)
    sizes = [(old, old if new is None else new) for old, new in zip(input.shape[2:], wanted, strict=True)]
    require(all(type(new) is int and new > 0 for _, new in sizes), "its output size is not positive")
    if all(old % new == 0 for old, new in sizes):
        return avg_pool2d(b, input, [old // new for old, new in sizes])
    y = b.add("interpolate", input, size=[new for _, new in sizes], mode="area", align_corners=False)
    return b.result(y, image_format(input), input)


@lowers(torch.mean, Tensor.mean)
def mean(b: Builder, input: Value, dim: Pair = (), keepdim: bool = False) -> Value:
    require_float(input, 4)
    require(dim in ((2, 3), [2, 3], (-2, -1), [-2, -1], (-1, -2), [-1, -2]), "it is not over height and width")
    y = _image_mean(b, input)
    y = y if keepdim else b.add("reshape", y, shape=input.shape[:2])
    return b.result(y, layout.row_major(len(y.shape)), input)
