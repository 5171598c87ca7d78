"""Joining tensors, and taking them apart."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from spotweld._fuse import calls
from spotweld._fuse.lowering import layout
from spotweld._fuse.lowering.builder import HALVES, Builder, Value
from spotweld._fuse.lowering.ops.common import VIEWS, Lowering, lowers, require, require_float
from spotweld._fuse.lowering.ops.views import as_view, preview, reshaping


@lowers(torch.cat, torch.concat)
def cat(b: Builder, tensors: Sequence[Value], dim: int = 0) -> Value:
    require(type(tensors) in (list, tuple) and type(dim) is int)
    for x in tensors:
        require_float(x)
        require(x.dtype not in HALVES or b.autocast in (None, x.dtype), "an operand is of the other 16-bit type")
    y = b.add("concat", *tensors, axis=dim)
    last = all(layout.is_channels_last(x.shape, x.strides) for x in tensors)
    return b.result(y, (layout.channels_last if last else layout.row_major)(len(y.shape)), *tensors)


@lowers(torch.stack)
def stack(b: Builder, tensors: Sequence[Value], dim: int = 0) -> Value:
    require(type(tensors) in (list, tuple) and type(dim) is int)
    for x in tensors:
        require_float(x)
        require(x.shape == tensors[0].shape and -x.rank - 1 <= dim <= x.rank)
    shape, axis = tensors[0].shape, dim % (tensors[0].rank + 1)
    if axis == len(shape):
        return cat(b, [reshaping(Tensor.unsqueeze)(b, x, axis) for x in tensors], axis)
    return reshaping(Tensor.view)(b, cat(b, tensors, axis), *shape[:axis], len(tensors), *shape[axis:])


def _cut(b: Builder, x: Value, cuts: dict[int, range], view: Tensor) -> Value:
    """`view` has the result's sizes, in which an axis of one element may be gone, or new."""
    require(view.dim() and view.numel(), "its result is empty or has no axes")
    y = b.read(x)
    for axis, cut in cuts.items():
        y = b.add("slice", y, axis=axis, start=cut[0], stop=cut[-1] + 1, step=cut.step)
    return as_view(x, view, y if y.shape == view.shape else b.add("reshape", y, shape=view.shape))


@lowers(Tensor.__getitem__, kind=VIEWS)
def getitem(b: Builder, input: Value, index: Any) -> Value:
    items = [item for item in (index if type(index) is tuple else (index,)) if item is not None]
    require(all(type(item) in (int, slice, type(...)) for item in items), "it picks elements by a list or a tensor")
    require(items.count(...) <= 1)
    view, _ = preview(Tensor.__getitem__, input, [index], {})
    if ... in items:
        items[items.index(...) : items.index(...) + 1] = [slice(None)] * (input.rank - len(items) + 1)
    taken = [range(size)[item] for size, item in zip(input.shape, items, strict=False)]
    cuts = {axis: range(cut, cut + 1) if type(cut) is int else cut for axis, cut in enumerate(taken)}
    return _cut(b, input, {axis: cut for axis, cut in cuts.items() if len(cut) < input.shape[axis]}, view)


@lowers(torch.narrow, Tensor.narrow, kind=VIEWS)
def narrow(b: Builder, input: Value, dim: int, start: int, length: int) -> Value:
    view, _ = preview(torch.narrow, input, [dim, start, length], {})
    return _cut(b, input, {dim: range(input.shape[dim])[start:][:length]}, view)


def _splitting(function: Callable[..., Any]) -> Lowering:
    drops_axis = function.__name__ == "unbind"

    def lowering(b: Builder, input: Value, *args: Any, **kwargs: Any) -> Value:
        views, _ = preview(function, input, args, kwargs)
        axis = kwargs.get("dim", kwargs.get("axis", (*args, 0, 0)[0 if drops_axis else 1]))  # NumPy's name works too.
        stops = list(accumulate(1 if drops_axis else view.shape[axis] for view in views))
        cuts = map(range, [0, *stops], stops)
        parts = [_cut(b, input, {axis: cut}, view) for cut, view in zip(cuts, views, strict=True)]
        return replace(input, register=None, base=input, parts=parts)

    return lowering


for _function in calls.SPLITS:
    lowers(_function, kind=VIEWS)(_splitting(_function))


@lowers(operator.getitem, kind=VIEWS)
def part(_: Builder, parts: Value, index: int) -> Value:
    return parts.parts[index]
