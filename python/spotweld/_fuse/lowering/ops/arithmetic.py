"""Arithmetic on tensors and Python numbers, with PyTorch's broadcasting and promotion."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import dropwhile

import torch
from torch import Tensor

from spotweld import _core
from spotweld._fuse.lowering import layout
from spotweld._fuse.lowering.builder import FLOATS, Builder, Value, core_type
from spotweld._fuse.lowering.layout import Order, Sizes
from spotweld._fuse.lowering.ops.common import MASKS, Lowering, lowers, require, require_float, require_number
from spotweld._fuse.lowering.ops.formats import broadcast_shape, elementwise_result, working_order
from spotweld._fuse.lowering.ops.norms import count_batch

Operand = Value | float


@dataclass(eq=False)
class _Scaled(Value):
    """A tensor times a vector of channels. With a shift it becomes an `fma`, which the planner folds into weights."""

    factors: Sequence[_core.Tensor] = ()


def _read(b: Builder, operand: Operand, shape: Sizes, order: Order) -> _core.Tensor:
    """The operand, to be broadcast to a result of `shape` whose axes are in `order`."""
    if not isinstance(operand, Value):
        return b.graph.constant(operand)
    if operand.shape == shape:
        return b.read(operand, order)
    missing = len(shape) - operand.rank
    tensor = b.read(operand, tuple(axis - missing for axis in order if axis >= missing))
    # Without its leading ones, a value for each channel is a vector, which is what the planner looks for.
    sizes = layout.permute((1,) * missing + operand.shape, order)
    return _core.reshape(tensor, list(dropwhile(lambda size: size == 1, sizes)) or [1])


def _binary(b: Builder, op: str, x: Operand, y: Operand, in_place: bool = False) -> Value:
    values = [operand for operand in (x, y) if isinstance(operand, Value)]
    require_number(*(operand for operand in (x, y) if not isinstance(operand, Value)))
    require(any(value.dtype in FLOATS for value in values), "no operand is a floating-point tensor")
    for value in values:
        if op != "mul" or value.dtype not in MASKS:
            require_float(value)
    shape, dtype = broadcast_shape(values), functools.reduce(torch.promote_types, (value.dtype for value in values))
    if in_place:
        require(values[0].shape == shape and values[0].dtype in FLOATS)
        dtype = values[0].dtype

    order = working_order(*values)
    tensors = [_read(b, operand, shape, order) for operand in (x, y)]
    for operand, other in zip((x, y), tensors[::-1], strict=True):
        if op == "add" and isinstance(operand, _Scaled) and (operand.shape, operand.order) == (shape, order):
            op, tensors = "fma", [*operand.factors, other]
    total = _core.reshape(_core.pointwise(op, tensors, core_type(dtype)), layout.permute(shape, order))
    result = elementwise_result(b, total, order, dtype, (x, y), in_place)
    for operand, other in ((x, y), (y, x)) if op in ("mul", "div") else ():
        is_divisor = op == "div" and operand is y
        if isinstance(operand, Value) and (is_divisor or (isinstance(other, Value) and other.leaves)):
            b.save(result, None if in_place and operand is x else operand)
    if op == "mul" and len(shape) > 1:
        for scaled, scale in (tensors, tensors[::-1]):
            if scaled.shape == total.shape and scale.shape == total.shape[-1:]:
                return _Scaled(**vars(result), factors=(scaled, scale))
    return result


def _operator(op: str, *, in_place: bool = False) -> Lowering:
    def lowering(b: Builder, input: Operand, other: Operand) -> Value:
        return _binary(b, op, input, other, in_place)

    return lowering


lowers(torch.add, Tensor.add)(_operator("add"))
lowers(torch.sub, Tensor.sub)(_operator("sub"))
lowers(torch.mul, Tensor.mul)(_operator("mul"))
lowers(torch.div, Tensor.div)(_operator("div"))
lowers(Tensor.sub_)(_operator("sub", in_place=True))
lowers(Tensor.mul_)(_operator("mul", in_place=True))
lowers(Tensor.div_)(_operator("div", in_place=True))


@lowers(Tensor.add_)
def add_(b: Builder, input: Value, other: Operand) -> Value:
    if input.dtype == torch.int64 and type(other) is int and other == 1:  # A hand-written norm counts its batches.
        count_batch(b, input)
        return input
    return _binary(b, "add", input, other, in_place=True)


@lowers(Tensor.__rsub__)
def subtract_from(b: Builder, input: Value, other: Operand) -> Value:
    return _binary(b, "sub", other, input)


@lowers(Tensor.__rdiv__)
def divide_into(b: Builder, input: Value, other: Operand) -> Value:
    return _binary(b, "mul", _unary(b, "reciprocal", input), other)


def _unary(b: Builder, op: str, x: Value, in_place: bool = False) -> Value:
    require_float(x)
    widened = b.autocast and b.device.type == "cuda" and op in ("reciprocal", "rsqrt") and not in_place
    dtype = torch.promote_types(x.dtype, torch.float32) if widened else x.dtype
    order = working_order(x)
    y = _core.pointwise(op, [b.read(x, order)], core_type(dtype))
    result = elementwise_result(b, y, order, dtype, [x], in_place)
    return result if op == "neg" else b.save(result, result)


def _function(op: str, *, in_place: bool = False) -> Lowering:
    def lowering(b: Builder, input: Value) -> Value:
        return _unary(b, op, input, in_place)

    return lowering


for _name in ("neg", "reciprocal", "rsqrt", "sqrt"):
    lowers(getattr(torch, _name), getattr(Tensor, _name))(_function(_name))
    lowers(getattr(torch, f"{_name}_"), getattr(Tensor, f"{_name}_"))(_function(_name, in_place=True))
