"""Finds the tensors in a call's arguments and results."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor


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
