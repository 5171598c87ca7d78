"""What every lowering shares: the registry, and the checks of operands."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from spotweld._fuse.lowering.builder import FLOATS, Value
from spotweld._fuse.program import REJECTED, Op, Refusal

Integers = int | Sequence[int]
Lowering = Callable[..., Value]

LOWERINGS: dict[Callable[..., Any], Lowering] = {}
# A plan is worth its call if it has a heavy op, or several others that it can merge. Views count for nothing.
HEAVY: set[Lowering] = set()
VIEWS: set[Lowering] = set()
DRAWING: set[Lowering] = set()  # Nor do these: drawing the noise takes as long as all of PyTorch's op.
# A GPU may run these slowly. So a plan takes one only if it would be clearly faster by itself.
CONTESTED: set[Lowering] = set()

MASKS = (torch.bool, torch.int8)


def lowers(*functions: Callable[..., Any], kind: set[Lowering] | None = None) -> Callable[[Lowering], Lowering]:
    def register(lowering: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(functions, lowering))
        if kind is not None:
            kind.add(lowering)
        return lowering

    return register


def lowers_by_axes(*functions: Callable[..., Any], kind: set[Lowering] | None = None) -> Callable[[Lowering], Lowering]:
    """Functions of one, two and three spatial axes. The lowering takes that number first."""

    def register(lowering: Lowering) -> Lowering:
        for axes, function in enumerate(functions, 1):
            lowers(function, kind=kind)(functools.partial(lowering, axes))
        return lowering

    return register


def spellings(*names: str) -> list[Callable[..., Any]]:
    """PyTorch's functions and methods of these names."""
    found = [getattr(torch.Tensor, name, None) for name in names] + [vars(torch).get(name) for name in names]
    return list(filter(None, found))


def work(ops: Sequence[Op]) -> list[Lowering]:
    return [lowering for op in ops if (lowering := LOWERINGS[op.function]) not in VIEWS and lowering not in DRAWING]


def require(condition: object, reason: str = REJECTED) -> None:
    if not condition:
        raise Refusal(reason)


def require_float(x: object, *ranks: int) -> None:
    if not isinstance(x, Value) or x.dtype not in FLOATS:
        raise Refusal("an operand is not a floating-point tensor")
    if ranks and x.rank not in ranks:
        raise Refusal(f"an operand has {x.rank} axes")


def require_number(*options: object) -> None:
    require(all(type(option) in (int, float) for option in options), "an option or an operand is not a Python number")


def common_type(*operands: object, in_place: bool = False) -> torch.dtype:
    """That of a result. Requires floating-point tensors, at least one, and Python numbers."""
    values = [x for x in operands if isinstance(x, Value)]
    require_number(*(x for x in operands if not isinstance(x, Value)))
    require(values, "no operand is a floating-point tensor")
    for value in values:
        require_float(value)
    return values[0].dtype if in_place else functools.reduce(torch.promote_types, (x.dtype for x in values))


def each(value: Integers, axes: int) -> tuple[int, ...]:
    """An option that has one number for all axes, or one for each."""
    items = tuple(value) if isinstance(value, Sequence) else (value,)
    require(len(items) in (1, axes) and all(type(n) is int for n in items), "an option is not an integer for each axis")
    return items * (axes // len(items))
