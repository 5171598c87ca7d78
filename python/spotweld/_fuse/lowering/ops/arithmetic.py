"""Arithmetic on tensors and Python numbers, with PyTorch's broadcasting and promotion."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from spotweld._fuse.lowering.builder import FLOATS, Builder, Operand, Value
from spotweld._fuse.lowering.ops.common import MASKS, Lowering, lowers, require, require_float, require_number
from spotweld._fuse.lowering.ops.formats import broadcast_shape, elementwise_result
from spotweld._fuse.lowering.ops.functions import unary
from spotweld._fuse.lowering.ops.norms import count_batch


def _inverts(b: Builder, divisor: float) -> bool:
    """Whether to multiply by its reciprocal instead: where that is exact, and on a GPU, as PyTorch does."""
    return 1e-30 < abs(divisor) < 1e30 and (b.device.type == "cuda" or abs(math.frexp(divisor)[0]) == 0.5)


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

    if op == "div" and isinstance(y, (int, float)) and _inverts(b, y):
        op, y = "mul", 1 / y
    operands: tuple[Operand, ...] = (x, y)
    for operand, other in ((x, y), (y, x)) if op == "add" else ():
        # A scale and a shift are a frozen norm, which the planner may fold into weights if it is one op.
        if isinstance(operand, Value) and operand.factors and operand.shape == shape:
            operands = (*operand.factors, other)
    result = elementwise_result(b, b.add("fma" if operands[2:] else op, *operands, dtype=dtype), (x, y), in_place)
    for operand, other in ((x, y), (y, x)) if op in ("mul", "div") else ():
        is_divisor = op == "div" and operand is y
        if isinstance(operand, Value) and (is_divisor or (isinstance(other, Value) and other.leaves)):
            b.save(result, None if in_place and operand is x else operand)
    for scaled, scale in (values, values[::-1]) if op == "mul" and len(values) == 2 and len(shape) > 1 else ():
        if scaled.shape == shape and math.prod(scale.shape) == max(scale.shape):
            result.factors = b.read(scaled), b.read(scale)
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
    return _binary(b, "mul", unary(b, "reciprocal", input), other)
