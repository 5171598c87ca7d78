"""Strides, and the memory formats that PyTorch chooses."""

from __future__ import annotations

import functools

from spotweld._fuse.outline import Sizes as Sizes

Order = tuple[int, ...]  # Axes, from the outermost in memory to the innermost.

# Each new size is planned anew, and a network asks the same few questions in block after block.
remembered = functools.lru_cache(1024)


@functools.cache
def row_major(rank: int) -> Order:
    return tuple(range(rank))


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


@remembered
def order_of(shape: Sizes, strides: Sizes) -> Order:
    """An axis of size 1 may stand anywhere; the two usual orders are preferred."""
    rank = len(shape)
    order = tuple(sorted(range(rank), key=lambda axis: -strides[axis]))
    usual = channels_last(rank) if is_channels_last(shape, strides) else row_major(rank)
    return usual if same_memory(shape, order, usual) else order


def same_memory(shape: Sizes, first: Order, second: Order) -> bool:
    return [axis for axis in first if shape[axis] > 1] == [axis for axis in second if shape[axis] > 1]


@remembered
def dense_strides(shape: Sizes, order: Order) -> Sizes:
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis], step = step, step * shape[axis]
    return tuple(strides)


@remembered
def is_channels_last(shape: Sizes, strides: Sizes) -> bool:
    """Whether PyTorch takes an image for channels-last, and so makes the next result channels-last too."""
    if len(shape) not in (4, 5) or strides[1] == 0:
        return False
    least = strides[1]
    for axis in reversed(channels_last(len(shape))):
        if strides[axis] < least or (axis == 0 and least == strides[1]):
            return False
        least = strides[axis] * shape[axis]
    return True
