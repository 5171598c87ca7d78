"""Remembers the Python state that a trace saw, and tells quickly whether it is still the same."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping
from operator import getitem, is_
from types import BuiltinFunctionType, FunctionType
from typing import Any

from torch import nn

from spotweld import _torch
from spotweld._fuse.program import is_constant, map_leaves

ABSENT = object()

# PyTorch's layers have many numbers, these and their `__constants__`, and pass them only where equal ones act alike.
_OPTIONS = ("training", "transposed", _torch.PADDING)


class _AnyOfType:
    """Matches a value that a trace cannot look into, such as a tensor, without keeping it alive."""

    __slots__ = ("kind",)

    def __init__(self, kind: type) -> None:
        self.kind = kind

    def __eq__(self, other: object) -> bool:
        return type(other) is self.kind


class _Number:
    """To `==`, 1 is also True, 1.0 and a tensor that holds it, and 0.0 is -0.0."""

    __slots__ = ("value",)

    def __init__(self, value: float) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return other is self.value or (type(other) is type(self.value) and repr(other) == repr(self.value))


def _exact_pattern(value: object) -> object:
    return _Number(value) if isinstance(value, (int, float)) else _pattern(value)


def _pattern(value: object) -> object:
    exact = is_constant(value) or isinstance(value, (nn.Module, FunctionType, BuiltinFunctionType, type))
    return value if exact else _AnyOfType(type(value))


def _attribute_pattern(name: str, value: object, options: tuple[str, ...]) -> object:
    if name in _torch.BOOKKEEPING:  # Comparing these would double the guard's time.
        return value
    # A plain dictionary compares with an ordered one, such as that of the hooks, much faster than its like does.
    if type(value) is OrderedDict and not value:
        return {}
    return map_leaves(_pattern if name in options else _exact_pattern, value)


class Guard:
    """Kept as parallel lists, so that `holds` loops in C."""

    def __init__(self) -> None:
        self._modules: list[nn.Module] = []
        self._classes: list[type] = []
        self._dicts: list[Mapping[Any, Any]] = []
        self._patterns: list[Mapping[Any, Any]] = []
        self._ordered: list[Mapping[str, Any]] = []
        self._orders: list[list[str]] = []
        self._spaces: list[Mapping[str, Any]] = []
        self._names: list[str] = []
        self._objects: list[object] = []
        self._attributes: list[tuple[object, str, object]] = []

    def watch_module(self, module: nn.Module) -> None:
        """Its class, attributes, hooks and children, and which parameters and buffers it has."""
        state = vars(module)
        self._modules.append(module)
        self._classes.append(type(module))
        options = (*_OPTIONS, *getattr(type(module), "__constants__", ()))
        self._dicts.append(state)
        self._patterns.append({name: _attribute_pattern(name, value, options) for name, value in state.items()})
        self.watch_name(state, _torch.PARAMETERS)
        self.watch_name(state, _torch.BUFFERS)
        if len(_torch.children(module)) > 1:
            self.watch_keys(_torch.children(module))

    def watch_keys(self, items: Mapping[str, Any]) -> None:
        self._ordered.append(items)
        self._orders.append(list(items))

    def watch_dict(self, items: Mapping[Any, Any]) -> None:
        self._dicts.append(items)
        self._patterns.append(map_leaves(_exact_pattern, items))

    def watch_name(self, space: Mapping[str, Any], name: str) -> None:
        self._spaces.append(space)
        self._names.append(name)
        self._objects.append(space[name])

    def watch_attribute(self, owner: object, name: str, value: object) -> None:
        """`value` may be `ABSENT`."""
        self._attributes.append((owner, name, value))

    def holds(self) -> bool:
        try:
            return (
                self._patterns == self._dicts
                and self._classes == list(map(type, self._modules))
                and self._orders == list(map(list, self._ordered))
                and all(map(is_, self._objects, map(getitem, self._spaces, self._names)))
                and all(getattr(owner, name, ABSENT) is value for owner, name, value in self._attributes)
            )
        except Exception:  # A name is gone, or a number has become an array that does not compare.
            return False
