"""Padding and reshaping."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from spotweld import _core
from spotweld._fuse import layout
from spotweld._fuse.builder import Builder, Value
from spotweld._fuse.ops.common import (
    IMAGE,
    VIEWS,
    image_format,
    lowers,
    require,
    require_float,
)


@lowers(functional.pad)
def pad(b: Builder, input: Value, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Value:
    require_float(input, 4)
    require(mode == "constant" and not value, "it does not pad with zeros")
    require(len(pad) in (2, 4) and min(pad) >= 0 and max(pad) > 0, "it does not only add rows and columns")
    left, right, top, bottom = (*pad, 0, 0)[:4]
    y = _core.pad(b.read(input, IMAGE), (0, top, left, 0), (0, bottom, right, 0))
    return b.result(y, IMAGE, image_format(input), input.dtype, input)


@lowers(torch.reshape, Tensor.reshape, kind=VIEWS)
def reshape(b: Builder, input: Value, *shape: Any) -> Value:
    require_float(input)
    sizes = shape[0] if len(shape) == 1 and isinstance(shape[0], Sequence) else shape
    require(sizes and all(type(size) is int and (size > 0 or size == -1) for size in sizes), "it is not given sizes")
    count = math.prod(input.shape)
    sizes = [count // -math.prod(sizes) if size == -1 else size for size in sizes]
    require(min(sizes) > 0 and math.prod(sizes) == count)
    # PyTorch gives a view with other strides where it can. These are the cases in which its result is row-major.
    contiguous = layout.same_memory(input.shape, input.memory_order, layout.row_major(input.rank))
    require(contiguous or sizes == [input.shape[0], count // input.shape[0]], "PyTorch may give a strided view")
    require(contiguous or input.memory_order == IMAGE, "PyTorch may give a strided view")
    order = layout.row_major(len(sizes))
    return b.result(_core.reshape(b.read(input), sizes), order, order, input.dtype, input)


@lowers(Tensor.view, kind=VIEWS)
def view(b: Builder, input: Value, *shape: Any) -> Value:
    require(layout.same_memory(input.shape, input.memory_order, layout.row_major(input.rank)), "it is not contiguous")
    return reshape(b, input, *shape)


@lowers(torch.flatten, Tensor.flatten, kind=VIEWS)
def flatten(b: Builder, input: Value, start_dim: int = 0, end_dim: int = -1) -> Value:
    require(all(-input.rank <= dim < input.rank for dim in (start_dim, end_dim)))
    start, end = start_dim % input.rank, end_dim % input.rank
    require(start <= end)
    return reshape(b, input, *input.shape[:start], -1, *input.shape[end + 1 :])
