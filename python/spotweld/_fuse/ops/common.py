"""What every lowering shares: the registry, and the checks of operands."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from spotweld._fuse import layout
from spotweld._fuse.builder import FLOATS, Value
from spotweld._fuse.layout import Order
from spotweld._fuse.program import Refusal

Pair = int | Sequence[int]
Lowering = Callable[..., Value]

LOWERINGS: dict[Callable[..., Any], Lowering] = {}
# A plan is worth its call if it has a heavy op, or several others that it can merge. Views count for nothing.
HEAVY: set[Lowering] = set()
VIEWS: set[Lowering] = set()

IMAGE = layout.channels_last(4)


def lowers(*functions: Callable[..., Any], kind: set[Lowering] | None = None) -> Callable[[Lowering], Lowering]:
    def register(lowering: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(functions, lowering))
        if kind is not None:
            kind.add(lowering)
        return lowering

    return register


def require(condition: object, reason: str = "PyTorch rejects its operands") -> None:
    if not condition:
        raise Refusal(reason)


def require_float(x: object, *ranks: int) -> None:
    require(isinstance(x, Value) and x.dtype in FLOATS, "an operand is not a floating-point tensor")
    assert isinstance(x, Value)
    require(not ranks or x.rank in ranks, f"an operand has {x.rank} axes")


def pair(value: Pair) -> tuple[int, int]:
    items = tuple(value) if isinstance(value, Sequence) else (value,)
    require(len(items) in (1, 2) and all(type(item) is int for item in items), "an option is not a pair of integers")
    return items[0], items[-1]


def image_format(*images: Value) -> Order:
    """The memory order of a result that follows its operands' format."""
    last = any(layout.is_channels_last(image.shape, image.strides) for image in images)
    return IMAGE if last else layout.row_major(images[0].rank)


def elementwise_order(x: Value) -> Order:
    require(all(stride or size == 1 for size, stride in zip(x.shape, x.strides, strict=True)), "it reads a broadcast")
    return x.memory_order
