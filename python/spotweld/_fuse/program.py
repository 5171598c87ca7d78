"""What a trace records: calls of PyTorch functions on numbered tensors."""

from __future__ import annotations

import enum
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

_CONSTANTS = (type(None), bool, int, float, str, bytes, range, type(...), enum.Enum)
_TORCH_CONSTANTS = (torch.Size, torch.dtype, torch.device, torch.memory_format, torch.distributed.ProcessGroup)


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


@dataclass(frozen=True)
class Program:
    """The registers hold the call's tensors, then `holders[i][names[i]]` for each i, then the ops' results."""

    holders: list[dict[str, Any]]
    names: list[str]
    ops: list[Op]
    result: Any
    returned: frozenset[int]
    last_use: list[int]  # For each register, the position of an op, or `len(ops)` if it is returned.


def is_constant(value: object) -> bool:
    if type(value) in (tuple, frozenset):
        return all(map(is_constant, value))  # type: ignore[call-overload]
    return isinstance(value, _CONSTANTS + _TORCH_CONSTANTS)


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
    return map_leaves(lambda leaf: lookup(leaf.index) if type(leaf) is Register else leaf, template)


def evaluate(op: Op, values: list[Any]) -> None:
    """Runs an op in PyTorch."""
    lookup = values.__getitem__
    values[op.writes] = op.function(*fill(op.args, lookup), **fill(op.kwargs, lookup))
