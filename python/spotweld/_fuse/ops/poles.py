"""Finds the ops that would turn an unused output's gradient into NaN.

Autograd skips a branch that the loss does not use. A plan runs it on zeros, and zero times an infinite slope is NaN.
"""

from __future__ import annotations

from collections import defaultdict

from spotweld._fuse import calls
from spotweld._fuse.builder import Builder
from spotweld._fuse.program import Op, Program, Register


def first_avoidable_pole(program: Program, start: int, stop: int, builder: Builder, outputs: list[int]) -> int | None:
    """The position of the first op with a pole that some of the stretch's differentiable outputs do not depend on."""
    seeded = {output for output in outputs if builder.values[output].leaves}
    reached = defaultdict(set, {output: {output} for output in seeded})
    found = None
    for position in reversed(range(start, stop)):
        op = program.ops[position]
        if _has_pole(op) and builder.values[op.writes].leaves and reached[op.writes] != seeded:
            found = position
        for register in op.reads:
            reached[register] |= reached[op.writes]
    return found


def _has_pole(op: Op) -> bool:
    name = calls.name(op.function).strip("_")
    if name == "div":
        return isinstance(op.kwargs.get("other", op.args[-1] if op.args else None), Register)
    return name in ("rdiv", "reciprocal", "rsqrt", "sqrt")
