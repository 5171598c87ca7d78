"""Which sizes, types and devices a trace depended on. The fewer, the more inputs it serves."""

from __future__ import annotations

import dis
import itertools
from dataclasses import dataclass, field
from operator import attrgetter
from types import FrameType
from typing import Any


@dataclass
class Dependence:
    """On the tensors that a program is given. A result's size may follow from any of them."""

    of_all: str | None = None  # "ndim" or "shape".
    of_one: set[tuple[int, int | None]] = field(default_factory=set)  # A register, and one axis or all.
    attributes: set[tuple[int, str]] = field(default_factory=set)  # A register, and "dtype" or "device".

    def add_all(self, wanted: str) -> None:
        self.of_all = "shape" if self.of_all == "shape" else wanted

    def measure(self, values: list[Any]) -> list[object]:
        sizes: list[object] = list(map(attrgetter(self.of_all), values)) if self.of_all else []
        for register, axis in self.of_one:
            shape = values[register].shape
            sizes.append(shape if axis is None else shape[axis : axis + 1 or None])
        for register, name in self.attributes:
            sizes.append(getattr(values[register], name))
        return sizes


def axis_read(name: str, args: tuple[Any, ...], caller: FrameType) -> int | None:
    """The one axis that a query such as `x.size(1)` or `x.shape[1]` tells its caller, if it is no more than that."""
    if name == "size" and len(args) == 2 and type(args[1]) is int:
        return args[1]
    # A `torch.Size` cannot note what is read from it, but the caller's next instructions show it.
    rest = itertools.dropwhile(lambda step: step.offset != caller.f_lasti, dis.get_instructions(caller.f_code))
    match [(step.opname, step.argval, step.argrepr) for step in itertools.islice(rest, 3)]:
        case [
            ("LOAD_ATTR", "shape", _),
            ("LOAD_CONST" | "LOAD_SMALL_INT", int(axis), _),
            ("BINARY_SUBSCR", _, _) | ("BINARY_OP", _, "[]"),
        ] if name == "shape":
            return axis
    return None
