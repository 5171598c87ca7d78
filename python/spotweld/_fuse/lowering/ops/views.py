"""Padding, and views. `aliases` decides where a plan may take a view."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from spotweld._fuse.lowering import layout
from spotweld._fuse.lowering.builder import FLOATS, Builder, Value
from spotweld._fuse.lowering.layout import Sizes
from spotweld._fuse.lowering.ops.common import MASKS, VIEWS, Lowering, lowers, require, require_float
from spotweld._fuse.lowering.ops.formats import elementwise_order, image_format, is_dense
from spotweld._fuse.program import Refusal, map_leaves


@lowers(functional.pad)
def pad(b: Builder, input: Value, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Value:
    require_float(input, 4)
    require(mode == "constant" and not value, "it does not pad with zeros")
    require(len(pad) in (2, 4) and min(pad) >= 0 and max(pad) > 0, "it does not only add rows and columns")
    left, right, top, bottom = (*pad, 0, 0)[:4]
    y = b.add("pad", input, before=(0, 0, top, left), after=(0, 0, bottom, right))
    return b.result(y, image_format(input), input)


def _preview(
    function: Callable[..., Tensor], x: Value, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Tensor, Value | None]:
    """Lets PyTorch check the arguments and find the strides, without memory. Also gives `x`, unless it is copied."""
    require(x.dtype in (*FLOATS, *MASKS), "an operand is neither a floating-point tensor nor a mask")
    options = [*args, *kwargs.values()]
    map_leaves(lambda leaf: require(not isinstance(leaf, (Value, torch.dtype)), "it is not given sizes"), options)
    try:
        source = torch.empty_strided(x.shape, x.strides, device="meta")
        view = function(source, *args, **kwargs)
    except (IndexError, RuntimeError):
        raise Refusal("PyTorch rejects its operands") from None
    require(view.dim(), "its result has no axes")
    return view, x if view.untyped_storage() is source.untyped_storage() else None


def _reshaping(function: Callable[..., Tensor]) -> Lowering:
    """For a function that keeps all elements, in their row-major order."""

    def lowering(b: Builder, input: Value, *args: Any, **kwargs: Any) -> Value:
        view, base = _preview(function, input, args, kwargs)
        require(view.numel() == math.prod(input.shape), "it is a slice")
        y = b.add("reshape", input, shape=view.shape)
        return Value(tuple(view.shape), view.stride(), input.dtype, input.leaves, None, y, base)

    return lowering


for _function in (
    *(torch.flatten, torch.reshape, torch.squeeze, torch.unsqueeze),
    *(Tensor.flatten, Tensor.reshape, Tensor.squeeze, Tensor.unsqueeze, Tensor.view),
):
    lowers(_function, kind=VIEWS)(_reshaping(_function))


@lowers(Tensor.__getitem__, kind=VIEWS)
def add_axes(b: Builder, input: Value, index: Any) -> Value:
    items = index if type(index) is tuple else (index,)
    require(all(item in (None, ..., slice(None)) for item in items), "it does not only add axes")
    return _reshaping(Tensor.__getitem__)(b, input, index)


@lowers(torch.permute, Tensor.permute, kind=VIEWS)
def permute(b: Builder, input: Value, *axes: Any, dims: Sequence[int] | None = None) -> Value:
    given = dims or (axes[0] if len(axes) == 1 and isinstance(axes[0], Sequence) else axes)
    view, _ = _preview(torch.permute, input, [given], {})
    y = b.add("transpose", input, axes=given)
    return Value(tuple(view.shape), view.stride(), input.dtype, input.leaves, None, y, input)


# These give their operand itself, or a tensor with its memory, if there is nothing to change.


def alias(b: Builder, x: Value, dtype: torch.dtype | None = None, strides: Sizes | None = None) -> Value:
    """The same elements as a new value, rounded to `dtype`."""
    dtype = dtype or x.dtype
    if dtype != x.dtype:
        require_float(x)
        require(dtype in FLOATS, "it does not give a floating-point tensor")
        if not is_dense(x, x.memory_order):
            strides = layout.dense_strides(x.shape, elementwise_order(x))
    strides = strides or x.strides
    base = x if (dtype, strides) == (x.dtype, x.strides) else None
    return Value(x.shape, strides, dtype, x.leaves, None, b.cast(x, dtype), base)


@lowers(Tensor.contiguous, kind=VIEWS)
def contiguous(b: Builder, input: Value, *, memory_format: torch.memory_format = torch.contiguous_format) -> Value:
    copy, _ = _preview(Tensor.contiguous, input, (), {"memory_format": memory_format})
    return alias(b, input, strides=copy.stride())


@lowers(Tensor.type_as, kind=VIEWS)
def type_as(b: Builder, input: Value, other: Value) -> Value:
    require_float(input)
    require_float(other)
    return alias(b, input, other.dtype)


@lowers(Tensor.detach, kind=VIEWS)
def detach(b: Builder, input: Value) -> Value:
    require_float(input)
    require(not input.leaves, "it stops a gradient")
    return alias(b, input)
