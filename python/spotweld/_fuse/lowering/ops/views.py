"""Views that keep all elements. `aliases` decides where a plan may take a view."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from spotweld import graph
from spotweld._fuse.lowering import layout
from spotweld._fuse.lowering.builder import FLOATS, Builder, Value
from spotweld._fuse.lowering.layout import Sizes
from spotweld._fuse.lowering.ops.common import MASKS, VIEWS, Lowering, lowers, require, require_float
from spotweld._fuse.lowering.ops.formats import elementwise_order, is_dense
from spotweld._fuse.program import REJECTED, Refusal, map_leaves


def preview(
    function: Callable[..., Any], x: Value, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Any, Value | None]:
    """Lets PyTorch check the arguments and find the strides, without memory. Also gives `x`, unless it is copied."""
    require(x.dtype in (*FLOATS, *MASKS), "an operand is neither a floating-point tensor nor a mask")
    options = [*args, *kwargs.values()]
    map_leaves(lambda leaf: require(not isinstance(leaf, (Value, torch.dtype)), "it is not given sizes"), options)
    try:
        source = torch.empty_strided(x.shape, x.strides, device="meta")
        view = function(source, *args, **kwargs)
    except (IndexError, RuntimeError, ValueError):
        raise Refusal(REJECTED) from None
    if type(view) is tuple:
        return view, x
    require(view.dim(), "its result has no axes")
    return view, x if view.untyped_storage() is source.untyped_storage() else None


def as_view(x: Value, view: Tensor, y: graph.Tensor) -> Value:
    return Value(tuple(view.shape), view.stride(), x.dtype, x.leaves, None, y, x)


def reshaping(function: Callable[..., Tensor]) -> Lowering:
    """For a function that keeps all elements, in their row-major order."""

    def lowering(b: Builder, input: Value, *args: Any, **kwargs: Any) -> Value:
        view, base = preview(function, input, args, kwargs)
        return replace(as_view(input, view, b.add("reshape", input, shape=view.shape)), base=base)

    return lowering


for _function in (
    *(torch.flatten, torch.reshape, torch.squeeze, torch.unsqueeze),
    *(Tensor.flatten, Tensor.reshape, Tensor.squeeze, Tensor.unsqueeze, Tensor.view),
):
    lowers(_function, kind=VIEWS)(reshaping(_function))


@lowers(torch.permute, Tensor.permute, kind=VIEWS)
def permute(b: Builder, input: Value, *axes: Any, dims: Sequence[int] | None = None) -> Value:
    given = dims or (axes[0] if len(axes) == 1 and isinstance(axes[0], Sequence) else axes)
    view, _ = preview(torch.permute, input, [given], {})
    return as_view(input, view, b.add("transpose", input, axes=given))


@lowers(torch.transpose, Tensor.transpose, kind=VIEWS)
def transpose(b: Builder, input: Value, dim0: int, dim1: int) -> Value:
    preview(torch.transpose, input, [dim0, dim1], {})
    axes = list(range(input.rank))
    axes[dim0], axes[dim1] = axes[dim1], axes[dim0]
    return permute(b, input, axes)


@lowers(Tensor.expand, kind=VIEWS)
def expand(b: Builder, input: Value, *args: Any, **kwargs: Any) -> Value:
    view, _ = preview(Tensor.expand, input, args, kwargs)
    return as_view(input, view, b.add("expand", input, shape=view.shape))


@lowers(Tensor.expand_as, kind=VIEWS)
def expand_as(b: Builder, input: Value, other: Value) -> Value:
    require_float(other)
    b.read(other)  # So that another shape gets another plan.
    return expand(b, input, other.shape)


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
    copy, _ = preview(Tensor.contiguous, input, (), {"memory_format": memory_format})
    return alias(b, input, strides=copy.stride())


@lowers(Tensor.detach, kind=VIEWS)
def detach(b: Builder, input: Value) -> Value:
    require_float(input)
    require(not input.leaves, "it stops a gradient")
    return alias(b, input)
