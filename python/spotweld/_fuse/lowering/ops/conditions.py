"""Comparisons, and the ops that choose among their operands."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from spotweld import _torch, graph
from spotweld._fuse.lowering.builder import Builder, Operand, Value
from spotweld._fuse.lowering.ops.common import Lowering, common_type, lowers, require, require_float, spellings
from spotweld._fuse.lowering.ops.formats import broadcast_shape, elementwise_result

_COMPARISONS = {
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
}


def _rounded(b: Builder, x: Operand, dtype: torch.dtype) -> Operand:
    """These ops take a number in their tensors' type, where arithmetic takes it in fp32."""
    if not isinstance(x, (int, float)):
        return x
    require(math.isinf(x) or abs(x) <= torch.finfo(dtype).max, "a number is NaN, or too large for its type")
    return x if dtype == torch.float64 else b.add("cast", x, dtype=dtype)


def _comparison(op: str) -> Lowering:
    def lowering(b: Builder, input: Value, other: Operand) -> Value:
        require_float(input)
        dtype = common_type(input, other)
        operands = [_rounded(b, x, dtype) for x in (input, other)]
        if op in ("equal", "not_equal"):  # A value in a register has more digits than its type.
            operands = [b.add("cast", x, dtype=x.dtype) if _is_narrow(x) else x for x in operands]  # type: ignore[union-attr]
        result = elementwise_result(b, b.add(op, *operands), (input, other), in_place=False)
        result.leaves = 0
        return result

    return lowering


def _is_narrow(x: Operand) -> bool:
    return isinstance(x, Value) and x.dtype != torch.float64


for _name, _op in _COMPARISONS.items():
    _names = (_name, f"__{_name}__") if _name == "eq" else (_name, f"__{_name}__", _op)  # `equal` gives one bool.
    lowers(*spellings(*_names))(_comparison(_op))


def _require_conditions(*operands: object) -> None:
    require(all(isinstance(x, Value) and x.dtype == torch.bool for x in operands), "a condition is not a bool tensor")


def _logical(op: str) -> Lowering:
    def lowering(b: Builder, *operands: Value) -> Value:
        _require_conditions(*operands)
        return elementwise_result(b, b.add(op, *operands), operands, in_place=False)

    return lowering


for _name, _operator in (("and", "__and__"), ("or", "__or__"), ("not", "__invert__")):
    lowers(*spellings(f"logical_{_name}", f"bitwise_{_name}", _operator))(_logical(f"logical_{_name}"))


@lowers(torch.where)
def where(b: Builder, condition: Value, input: Operand, other: Operand) -> Value:
    _require_conditions(condition)
    dtype = common_type(input, other)
    y = b.add("select", condition, _rounded(b, input, dtype), _rounded(b, other, dtype), dtype=dtype)
    return b.save(elementwise_result(b, y, (condition, input, other), in_place=False), condition)


@lowers(Tensor.where)
def where_method(b: Builder, input: Value, condition: Value, other: Operand) -> Value:
    return where(b, condition, input, other)


def _extremum(op: str) -> Lowering:
    def lowering(b: Builder, input: Value, other: Value) -> Value:
        require_float(input)
        require_float(other)
        y = b.add(op, input, other, dtype=common_type(input, other))
        return b.save(elementwise_result(b, y, (input, other), in_place=False), input, other)

    return lowering


for _name in ("maximum", "minimum"):
    lowers(*spellings(_name))(_extremum(_name))


@functools.cache
def _bounds_pass_gradients() -> bool:
    """Whether a value on a bound gets all of its gradient. PyTorch's versions differ."""
    with _torch.without_torch_function(), _torch.undisturbed(None), torch.inference_mode(False), torch.enable_grad():
        x = torch.ones(1, device="cpu", requires_grad=True)
        return bool(x.clamp(min=1).grad_fn(x.detach()))  # type: ignore[misc, operator]


def _between_numbers(b: Builder, x: Value, low: Operand | None, high: Operand | None) -> graph.Tensor:
    """Only a value strictly between them gets a gradient."""
    tests = [b.add(op, x, bound) for op, bound in (("greater", low), ("less", high)) if bound is not None]
    flat: Operand = math.nan
    if low is not None:
        flat = b.add("select", b.add("less_equal", x, low), low if high is None else b.add("minimum", low, high), flat)
    if high is not None:
        flat = b.add("select", b.add("greater_equal", x, high), high, flat)
    return b.add("select", b.add("logical_and", *tests) if tests[1:] else tests[0], x, flat, dtype=x.dtype)


def _between_tensors(b: Builder, x: Value, low: Operand | None, high: Operand | None) -> Operand:
    """A value shares its gradient with a bound that it equals, unless it equals both. A NaN gives the bounds none."""
    raised = x if low is None else b.add("maximum", x, low)
    if high is None:
        return raised
    y = b.add("minimum", raised, high)
    if low is None:
        return y
    below, above = b.add("less", x, low), b.add("greater", x, high)
    whole = b.add("select", below, low, b.add("select", above, high, x))
    nan = b.add("add", b.add("select", b.add("logical_or", below, above), 0.0, x), math.nan)
    return b.add("select", b.add("not_equal", y, y), nan, b.add("select", b.add("equal", low, high), whole, y))


def _clamp(b: Builder, x: Value, bounds: tuple[Operand | None, Operand | None], in_place: bool) -> Value:
    require_float(x)
    given = [bound for bound in bounds if bound is not None]
    tensors = [bound for bound in given if isinstance(bound, Value)]
    require(given and len(tensors) in (0, len(given)))
    require(not in_place or broadcast_shape([x, *tensors]) == x.shape)
    dtype = common_type(x, *given, in_place=in_place)
    low, high = (None if bound is None else _rounded(b, bound, dtype) for bound in bounds)
    if _bounds_pass_gradients():
        y = b.add("clamp", x, -math.inf if low is None else low, math.inf if high is None else high, dtype=dtype)
    elif tensors:
        y = b.add("copy", _between_tensors(b, x, low, high), dtype=dtype)
    else:
        y = _between_numbers(b, x, low, high)
    return b.save(elementwise_result(b, y, [x, *tensors], in_place), None if in_place else x, *tensors)


def _register_clamps(end: str) -> None:
    @lowers(*spellings(f"clamp{end}", f"clip{end}"))
    def clamp(b: Builder, input: Value, min: Operand | None = None, max: Operand | None = None) -> Value:
        return _clamp(b, input, (min, max), in_place=bool(end))

    @lowers(*spellings(f"clamp_min{end}"))
    def clamp_min(b: Builder, input: Value, min: Operand) -> Value:
        return clamp(b, input, min=min)

    @lowers(*spellings(f"clamp_max{end}"))
    def clamp_max(b: Builder, input: Value, max: Operand) -> Value:
        return clamp(b, input, max=max)


_register_clamps("")
_register_clamps("_")
