"""Runs a program: as plans where it can, and op by op in PyTorch elsewhere."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from operator import or_
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from spotweld import _torch
from spotweld._fuse.lowering.ops import LOWERINGS
from spotweld._fuse.lowering.stretch import Stretch, find_stretch
from spotweld._fuse.outline import properties
from spotweld._fuse.program import UNKNOWN, Excluded, Op, Program, Refusal, evaluate, fill

MAX_PLANS = 32  # For each position in a program; the one that was used longest ago makes room.
EXCLUDED = "it is excluded"


class Listener(Protocol):
    """Hears of each step before it runs, and of a plan's outputs afterwards."""

    def fused(self, stretch: Stretch, ops: list[Op], values: list[Any]) -> None: ...
    def produced(self, outputs: Sequence[Tensor]) -> None: ...
    def refused(self, op: Op, reason: str) -> None: ...


class _Choice(NamedTuple):
    """What to do at a position, while the tensors in `registers` have this placement and these layouts."""

    registers: list[int]
    placement: object
    layouts: object
    is_like: Callable[..., bool] | None  # A quicker test of the layouts. Its no is not final.
    action: Stretch | str


def _placement(tensors: list[Tensor]) -> tuple[object, list[int]]:
    """All that a plan assumes about its inputs' addresses, and those."""
    try:
        pointers = list(map(Tensor.data_ptr, tensors))
    except (RuntimeError, TypeError):  # Not a tensor with memory.
        return None, []
    misaligned = reduce(or_, pointers) & 15 and [pointer & 15 for pointer in pointers]
    shared = len(set(pointers)) < len(pointers) and [pointers.index(pointer) for pointer in pointers]
    return (misaligned, shared, 0 in pointers), pointers


def _layouts(tensors: list[Tensor]) -> object:
    """All else that it assumes about them."""
    try:
        return list(map(Tensor.stride, tensors)), list(map(properties, tensors)), any(map(Tensor.is_neg, tensors))
    except (RuntimeError, TypeError):  # Not a strided tensor.
        return None


class Interpreter:
    def __init__(self, program: Program, rewrites: Mapping[str, bool]) -> None:
        self.program = program
        self._rewrites = rewrites
        # Each tuple is replaced whole, so threads need no lock.
        self._choices: list[tuple[_Choice, ...]] = [()] * len(program.ops)

    def run(self, values: list[Any], listener: Listener | None = None) -> Any:
        program = self.program
        ops, last_use = program.ops, program.last_use
        values += [None] * (len(last_use) - len(values))
        position = 0
        while position < len(ops):
            op = ops[position]
            if op.function in LOWERINGS:
                action, inputs, pointers = self._choose(position, values)
            else:
                action = EXCLUDED if type(op.function) is Excluded else UNKNOWN
            if isinstance(action, str):
                if listener:
                    listener.refused(op, action)
                evaluate(op, values)
                position, reads = position + 1, op.reads
            else:
                if listener:
                    listener.fused(action, ops[position : action.stop], values)
                if action.draws:
                    inputs = list(map(action.draw(values).__getitem__, action.inputs))
                    pointers = list(map(Tensor.data_ptr, inputs))
                for register, output in zip(action.outputs, action.node(inputs, pointers), strict=True):
                    values[register] = output
                if listener:
                    listener.produced([values[register] for register in action.outputs])
                position, reads = action.stop, action.given
            if position < len(ops):  # Free activations as early as the forward itself would.
                for register in reads:
                    if last_use[register] < position:
                        values[register] = None
        return fill(program.result, values.__getitem__)

    def _choose(self, position: int, values: list[Any]) -> tuple[Stretch | str, list[Tensor], list[int]]:
        choices = self._choices[position]
        registers = None
        for index, choice in enumerate(choices):
            if choice.registers != registers:  # The plans for different sizes take the same ones.
                registers = choice.registers
                tensors = [values[register] for register in registers]
                (placement, pointers), layouts = _placement(tensors), None
            if placement == choice.placement and (
                (choice.is_like and choice.is_like(*tensors))
                or (layouts := layouts or _layouts(tensors)) == choice.layouts
            ):
                if index:
                    self._choices[position] = (choice, *choices[:index], *choices[index + 1 :])
                return choice.action, tensors, pointers

        action: Stretch | str
        try:
            action = find_stretch(self.program, position, values, self._rewrites)
            registers = action.given
        except Refusal as refusal:
            action, registers = str(refusal), self.program.ops[position].reads
        tensors = [values[register] for register in registers]
        placement, pointers = _placement(tensors)
        is_like = None if isinstance(action, str) else _torch.likeness(tensors)
        choice = _Choice(registers, placement, _layouts(tensors), is_like, action)
        self._choices[position] = (choice, *choices[: MAX_PLANS - 1])
        return action, tensors, pointers
