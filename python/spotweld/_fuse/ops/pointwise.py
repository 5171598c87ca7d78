"""Activations and arithmetic."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from spotweld import _core
from spotweld._fuse.builder import Builder, Value, core_type
from spotweld._fuse.layout import Order
from spotweld._fuse.ops.common import elementwise_order, lowers, require, require_float
from spotweld._fuse.ops.norms import count_batch


def _axes(*operands: Value) -> Order:
    """The order in which the core already has an operand, or else the one that reads memory front to back."""
    return next((value.order for value in operands if value.tensor is not None), operands[0].memory_order)


@lowers(functional.relu, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_)
def relu(b: Builder, input: Value, inplace: bool = False) -> Value:
    require_float(input)
    order = _axes(input)
    y = _core.pointwise("relu", [b.read(input, order)])
    return b.result(y, order, elementwise_order(input), input.dtype, input)


def _add(b: Builder, x: Value, y: Any, in_place: bool) -> Value:
    require_float(x)
    require_float(y, x.rank)
    require(all(n in (1, m) for m, n in zip(x.shape, y.shape, strict=True)), "its first operand is broadcast")
    dtype = x.dtype if in_place else torch.promote_types(x.dtype, y.dtype)
    order = _axes(x, y)
    tensors = [b.read(x, order), b.read(y, order)]
    narrowed = [
        t.dtype for t, v in zip(tensors, (x, y), strict=True) if v.dtype == dtype and t.dtype != core_type(dtype)
    ]
    total = _core.pointwise("add", tensors, narrowed[0] if narrowed else core_type(dtype))
    return b.result(total, order, elementwise_order(x), dtype, x, y)


@lowers(torch.add, Tensor.add)
def add(b: Builder, input: Value, other: Value) -> Value:
    return _add(b, input, other, in_place=False)


@lowers(Tensor.add_)
def add_(b: Builder, input: Value, other: Value | int) -> Value:
    if input.dtype == torch.int64 and type(other) is int and other == 1:  # A hand-written norm counts its batches.
        count_batch(b, input)
        return input
    return _add(b, input, other, in_place=True)
