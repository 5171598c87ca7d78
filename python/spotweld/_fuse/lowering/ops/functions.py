"""Elementary functions and powers."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from spotweld._fuse.lowering import layout
from spotweld._fuse.lowering.builder import HALVES, Builder, Operand, Value
from spotweld._fuse.lowering.ops.common import Lowering, common_type, lowers, require, spellings
from spotweld._fuse.lowering.ops.formats import elementwise_result

_IN_FP32 = ("exp", "log", "pow", "reciprocal", "rsqrt")  # Under CUDA's autocast, unless in place.
_SAVE_RESULT = ("exp", "reciprocal", "rsqrt", "sqrt")
_ROOTS = {0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}


def _result_type(b: Builder, op: str, in_place: bool, *operands: Operand) -> torch.dtype:
    dtype = common_type(*operands, in_place=in_place)
    return torch.float32 if op in _IN_FP32 and not in_place and b.widens and dtype in HALVES else dtype


def _save_operands(b: Builder, result: Value, in_place: bool, *operands: Operand) -> Value:
    """PyTorch saves a copy of one that it overwrites, or that autocast has widened."""
    values = [x for x in operands[in_place:] if isinstance(x, Value)]
    return b.save(result, *[x for x in values if in_place or not (b.widens and x.dtype != result.dtype)])


def unary(b: Builder, op: str, x: Value, in_place: bool = False) -> Value:
    result = elementwise_result(b, b.add(op, x, dtype=_result_type(b, op, in_place, x)), [x], in_place)
    if op in _SAVE_RESULT:
        return b.save(result, result)
    return result if op == "neg" else _save_operands(b, result, in_place, x)


def _function(op: str, in_place: bool) -> Lowering:
    def lowering(b: Builder, input: Value) -> Value:
        return unary(b, op, input, in_place)

    return lowering


for _name in ("abs", "cos", "exp", "log", "neg", "reciprocal", "rsqrt", "sin", "sqrt"):
    lowers(*spellings(_name))(_function(_name, False))
    lowers(*spellings(f"{_name}_"))(_function(_name, True))


def _power(b: Builder, base: Operand, exponent: Operand, in_place: bool = False) -> Value:
    dtype = _result_type(b, "pow", in_place, base, exponent)
    if isinstance(exponent, Value):
        result = elementwise_result(b, b.add("pow", base, exponent, dtype=dtype), (base, exponent), in_place)
        if not isinstance(base, Value):
            result.strides = layout.dense_strides(result.shape, layout.row_major(result.rank))
        require(not in_place or (isinstance(base, Value) and base.shape == result.shape))
        b.save(result, result if exponent.leaves else None)
        return _save_operands(b, result, in_place, base, exponent)

    # As in PyTorch, the usual exponents take a few instructions.
    if exponent in (2, 3):
        y = b.add("mul", base, base if exponent == 2 else b.add("mul", base, base, dtype=dtype), dtype=dtype)
    elif exponent == -0.5 and isinstance(base, Value) and base.leaves:  # Unlike `rsqrt`, it has a slope of 0 at -inf.
        y = b.add("rsqrt", b.add("select", b.add("equal", base, -math.inf), math.nan, base, dtype=dtype), dtype=dtype)
    elif exponent in _ROOTS:
        y = b.add(_ROOTS[exponent], base, dtype=dtype)  # type: ignore[index]
    else:
        y = b.add("pow", base, exponent, dtype=dtype)
    return _save_operands(b, elementwise_result(b, y, [base], in_place), in_place, base)


@lowers(*spellings("pow"), Tensor.__pow__)
def power(b: Builder, input: Operand, exponent: Operand) -> Value:
    return _power(b, input, exponent)


@lowers(Tensor.pow_, Tensor.__ipow__)
def power_(b: Builder, input: Value, exponent: Operand) -> Value:
    return _power(b, input, exponent, in_place=True)


@lowers(Tensor.__rpow__)
def power_of(b: Builder, input: Value, other: Operand) -> Value:
    return _power(b, other, input)


@lowers(*spellings("square"))
def square(b: Builder, input: Value) -> Value:
    return _power(b, input, 2)


@lowers(*spellings("square_"))
def square_(b: Builder, input: Value) -> Value:
    return _power(b, input, 2, in_place=True)
