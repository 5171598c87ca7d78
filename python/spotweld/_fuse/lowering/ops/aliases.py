"""Inside a plan a view is a copy. This finds how far a stretch of ops can go before someone could tell."""

from __future__ import annotations

from torch import Tensor

from spotweld._fuse import calls
from spotweld._fuse.lowering.ops.common import HEAVY, LOWERINGS, VIEWS
from spotweld._fuse.program import Op, Program, Refusal


def end_without_aliases(program: Program, start: int, end: int) -> int:
    """The last position up to `end` at which a plan from `start` may stop. Refuses if there is none."""
    while (view := _first_noticed(program, start, end)) is not None:
        if view == start:
            raise Refusal("it is a view that is written to, or that outlives the ops around it")
        end = view
    return end


def _first_noticed(program: Program, start: int, end: int) -> int | None:
    """The position of the first view whose memory is overwritten, or shared after the stretch."""
    last_use = program.last_use
    made: dict[int, int] = {}  # For each register that the stretch makes, the position of its op.
    bases: dict[int, int] = {}  # For each view, the register that owns its memory.
    slices: dict[int, int] = {}  # For each view with gaps or repeats, which an output would not have, its position.
    noticed: list[int] = []

    def notice(register: int, position: int) -> None:
        """Notes the views that show the memory of `register` under another name, from `position` on."""
        base = bases.get(register, register)
        views = [view for view in bases if bases[view] == base]
        others = [other for other in (base, *views) if other != register]
        if any(other not in made or last_use[other] >= position for other in others):
            noticed.extend(made[view] for view in views if view == register or last_use[view] >= position)

    for position in range(start, end):
        op = program.ops[position]
        lowering = LOWERINGS[op.function]
        if op.writes == op.reads[0]:
            notice(op.writes, position + 1)
            continue
        made[op.writes] = position
        if lowering in VIEWS:
            bases[op.writes] = bases.get(op.reads[0], op.reads[0])
            if op.reads[0] in slices or _is_slice(op):
                slices[op.writes] = slices.get(op.reads[0], position)
        elif lowering in HEAVY and bases:  # A norm overwrites its running statistics.
            for register in op.reads[1:]:
                if register not in made:
                    notice(register, position + 1)
    for view in bases:
        if last_use[view] >= end:
            notice(view, end)
    noticed += (position for view, position in slices.items() if last_use[view] >= end)
    return min(noticed, default=None)


def _is_slice(op: Op) -> bool:
    if op.function is not Tensor.__getitem__:
        return op.function in calls.SPLITS or op.name in ("narrow", "expand", "expand_as")
    return any(
        item not in (None, ..., slice(None)) for item in (op.args[1] if type(op.args[1]) is tuple else op.args[1:])
    )
