"""What a trace records: calls of PyTorch functions on numbered tensors."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from spotweld._fuse.calibration import Calibration

_CONSTANTS = {type(None), bool, int, float, str, bytes, range, type(...), torch.distributed.ProcessGroup}
_CONSTANTS |= {torch.Size, torch.dtype, torch.device, torch.memory_format}

UNKNOWN = "Spotweld does not have this op"
ALONE = "there is nothing to fuse it with"
REJECTED = "PyTorch rejects its operands"
UNKNOWN_OPTION = "it has an option that Spotweld does not know"


class Refusal(BaseException):
    """Why something stays in PyTorch. It is no `Exception`, so that a traced forward cannot catch it by accident."""


@dataclass(frozen=True, slots=True)
class Register:
    """Stands for a tensor. An in-place op writes the register of its operand; every other op writes a new one."""

    index: int


@dataclass(frozen=True, slots=True)
class Op:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    reads: list[int]
    writes: int
    name: str
    label: str  # The path of the module that made the call.
    source: str = ""  # The file and the line, outside PyTorch and Spotweld, that led to it.
    calibration: Calibration | None = None  # Of the layer that made the call.
    # Each register's position in `args`, unless some are nested or keywords. Most calls need no more than this.
    places: list[tuple[int, int]] | None = field(init=False)

    def __post_init__(self) -> None:
        places = [(place, arg.index) for place, arg in enumerate(self.args) if type(arg) is Register]
        object.__setattr__(self, "places", places if len(places) == len(self.reads) else None)


class Excluded(functools.partial[Any]):
    """A function under another identity, for which there is no lowering."""


@dataclass(frozen=True)
class Program:
    """The registers hold the tensors that it is given, and the ops' results."""

    ops: list[Op]
    result: Any
    returned: frozenset[int]
    last_use: list[int]  # For each register, the position of an op, or `len(ops)` if it is returned.
    assumed: tuple[tuple[int, str, object], ...] = ()  # What it took results for: a register, an attribute, its value.

    def excluding(self, paths: Iterable[str]) -> Program:
        """The same program, in which the ops of these modules stay in PyTorch."""
        ops = [replace(op, function=Excluded(op.function)) if is_within(op.label, paths) else op for op in self.ops]
        return replace(self, ops=ops)


def last_uses(ops: list[Op], registers: int, returned: Iterable[int]) -> list[int]:
    last_use = [0] * registers
    for position, op in enumerate(ops):
        for index in (*op.reads, op.writes):
            last_use[index] = position
    for index in returned:
        last_use[index] = len(ops)
    return last_use


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name


def is_within(path: str, ancestors: Iterable[str]) -> bool:
    return any(f"{path}.".startswith(f"{ancestor}.") for ancestor in ancestors)


def is_constant(value: object) -> bool:
    """A subclass's object is none, since it may have attributes and methods."""
    if type(value) in (tuple, frozenset):
        return all(map(is_constant, value))  # type: ignore[call-overload]
    return type(value) in _CONSTANTS


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """A copy of nested plain containers, with `function` applied to everything else."""
    kind = type(value)
    if kind is tuple or kind is list:
        return kind([map_leaves(function, item) for item in value])
    if kind is dict or kind is OrderedDict:
        return kind({key: map_leaves(function, item) for key, item in value.items()})
    if kind is slice:
        return slice(*map_leaves(function, (value.start, value.stop, value.step)))
    return function(value)


def fill(template: Any, lookup: Callable[[int], Any]) -> Any:
    """Replaces each register in `template` with what it holds."""
    if type(template) is Register:
        return lookup(template.index)
    return map_leaves(lambda leaf: lookup(leaf.index) if type(leaf) is Register else leaf, template)


def arguments(op: Op, lookup: Callable[[int], Any]) -> tuple[list[Any], dict[str, Any]]:
    """The op's, with what each register holds."""
    if op.places is None:
        return fill(list(op.args), lookup), fill(op.kwargs, lookup)
    args = list(op.args)
    for place, register in op.places:
        args[place] = lookup(register)
    return args, op.kwargs


def evaluate(op: Op, values: list[Any]) -> None:
    """Runs an op in PyTorch."""
    args, kwargs = arguments(op, values.__getitem__)
    values[op.writes] = op.function(*args, **kwargs)
