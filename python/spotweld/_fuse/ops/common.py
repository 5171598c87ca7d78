"""What every lowering shares: the registry, and the checks of operands."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any

import torch

from spotweld import _core
from spotweld._fuse import layout
from spotweld._fuse.builder import FLOATS, Builder, Value
from spotweld._fuse.layout import Order, Sizes
from spotweld._fuse.program import Op, Refusal

Pair = int | Sequence[int]
Lowering = Callable[..., Value]

LOWERINGS: dict[Callable[..., Any], Lowering] = {}
# A plan is worth its call if it has a heavy op, or several others that it can merge. Views count for nothing.
HEAVY: set[Lowering] = set()
VIEWS: set[Lowering] = set()

IMAGE = layout.channels_last(4)
MASKS = (torch.bool, torch.int8)


def lowers(*functions: Callable[..., Any], kind: set[Lowering] | None = None) -> Callable[[Lowering], Lowering]:
    def register(lowering: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(functions, lowering))
        if kind is not None:
            kind.add(lowering)
        return lowering

    return register


def work(ops: Sequence[Op]) -> list[Lowering]:
    return [lowering for op in ops if (lowering := LOWERINGS[op.function]) not in VIEWS]


def require(condition: object, reason: str = "PyTorch rejects its operands") -> None:
    if not condition:
        raise Refusal(reason)


def require_float(x: object, *ranks: int) -> None:
    require(isinstance(x, Value) and x.dtype in FLOATS, "an operand is not a floating-point tensor")
    assert isinstance(x, Value)
    require(not ranks or x.rank in ranks, f"an operand has {x.rank} axes")


def require_number(*options: object) -> None:
    require(all(type(option) in (int, float) for option in options), "an option or an operand is not a Python number")


def pair(value: Pair) -> tuple[int, int]:
    items = tuple(value) if isinstance(value, Sequence) else (value,)
    require(len(items) in (1, 2) and all(type(item) is int for item in items), "an option is not a pair of integers")
    return items[0], items[-1]


def image_format(*images: Value) -> Order:
    """The memory order of a result that follows its operands' format."""
    last = any(layout.is_channels_last(image.shape, image.strides) for image in images)
    return IMAGE if last else layout.row_major(images[0].rank)


def elementwise_order(*operands: Value | float) -> Order:
    """The memory order of a pointwise result, as PyTorch's `TensorIterator` finds it."""
    values = [operand for operand in operands if isinstance(operand, Value)]
    shape = broadcast_shape(values)
    rank = len(shape)
    if len(values) == len(operands) and all(value.shape == shape for value in values):
        for usual in (layout.row_major(rank), IMAGE)[: 1 + (rank == 4)]:
            if all(is_dense(value, usual) for value in values):
                return usual

    def strides(value: Value) -> list[int]:
        own = zip(value.shape, value.strides, shape[rank - value.rank :], strict=True)
        return [0] * (rank - value.rank) + [stride if size == full else 0 for size, stride, full in own]

    def outer(first: int, second: int) -> bool | None:
        """Whether `first` lies outside `second`, by the first operand that tells them apart."""
        for steps in map(strides, values):
            if steps[first] and steps[second] and (steps[first] != steps[second] or shape[first] > shape[second]):
                return steps[first] >= steps[second]
        return None

    # An insertion sort from the innermost axis, which passes over the pairs that nothing decides.
    axes = list(reversed(range(rank)))
    for start in range(1, rank):
        moving = start
        for other in reversed(range(start)):
            swap = outer(axes[other], axes[moving])
            if swap:
                axes[other], axes[moving], moving = axes[moving], axes[other], other
            elif swap is not None:
                break
    return tuple(reversed(axes))


def elementwise_result(
    b: Builder, y: _core.Tensor, order: Order, dtype: torch.dtype, operands: Sequence[Value | float], in_place: bool
) -> Value:
    """`y` has its axes in `order`. An op in place keeps its first operand's strides."""
    values = [operand for operand in operands if isinstance(operand, Value)]
    result = b.result(y, order, elementwise_order(*operands), dtype, *values)
    if in_place:
        result.strides = values[0].strides
    return result


def working_order(*operands: Value) -> Order:
    """The order in which the core already has the largest operand, or else the one that follows the result's memory."""
    shape = broadcast_shape(operands)
    built = (value.order for value in operands if value.tensor is not None and value.shape == shape)
    return next(built, None) or layout.order_of(shape, layout.dense_strides(shape, elementwise_order(*operands, 0)))


def broadcast_shape(values: Sequence[Value]) -> Sizes:
    axes = [set(sizes) - {1} for sizes in zip_longest(*(value.shape[::-1] for value in values), fillvalue=1)]
    require(all(len(sizes) <= 1 for sizes in axes))
    return tuple(max(sizes, default=1) for sizes in reversed(axes))


def is_dense(x: Value, order: Order) -> bool:
    dense = layout.dense_strides(x.shape, order)
    return all(size == 1 or have == want for size, have, want in zip(x.shape, x.strides, dense, strict=True))
