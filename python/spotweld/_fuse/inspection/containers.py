"""Finds the tensors in a model, and in a call's arguments and results."""

from __future__ import annotations

import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

from torch import Tensor, nn


def named_leaves(value: object, path: str = "") -> Iterator[tuple[str, object]]:
    """What nested containers hold, under the keys that lead there."""
    if isinstance(value, Mapping):
        items: Any = value.items()
    elif isinstance(value, (tuple, list)):
        items = zip(getattr(value, "_fields", itertools.count()), value, strict=False)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        items = [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    else:
        yield path, value
        return
    for key, item in items:
        yield from named_leaves(item, f"{path}.{key}" if path else str(key))


def named_tensors(value: object) -> Iterator[tuple[str, Tensor]]:
    return ((name, x) for name, x in named_leaves(value) if isinstance(x, Tensor))


def tensors_in(value: object) -> list[Tensor]:
    return [x for _, x in named_tensors(value)]


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """A copy of the containers that `named_leaves` enters, with `function` applied to each tensor."""
    if isinstance(value, Tensor):
        return function(value)
    if type(value) not in (dict, list, tuple) and not tensors_in(value):
        return value
    if isinstance(value, (tuple, list)):
        items = [map_tensors(function, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, Mapping):
        mapping = copy.copy(value) if isinstance(value, MutableMapping) else {}
        for key, item in value.items():
            mapping[key] = map_tensors(function, item)
        return mapping
    twin = copy.copy(value)
    for field in dataclasses.fields(value):  # It may be frozen.
        object.__setattr__(twin, field.name, map_tensors(function, getattr(value, field.name, None)))
    return twin


def named_state(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Its parameters and buffers under the names of `state_dict`, and the tensors in its other attributes."""
    yield from model.named_parameters()
    yield from model.named_buffers()
    for path, module in model.named_modules():
        for name, value in vars(module).items():
            items = enumerate(value) if isinstance(value, (tuple, list)) else [("", value)]
            yield from ((f"{path}.{name}.{i}".strip("."), x) for i, x in items if isinstance(x, Tensor))
