"""Memory that shows what a kernel did wrong: unwritten bytes read as NaN, and guard bands catch stray writes."""

from collections.abc import Sequence

import torch
from torch import Tensor

POISON = 0xFF  # NaN in every floating type.
GUARD_BYTES = 1 << 14
LAYOUTS = ("dense", "planar", "sliced", "misaligned", "expanded")


class Block:
    def __init__(self, size: int, device: str, offset: int = 0) -> None:
        """Starts `offset` bytes past a multiple of 256."""
        self.whole = torch.full((size + 2 * GUARD_BYTES + 512,), POISON, dtype=torch.uint8, device=device)
        self.start = GUARD_BYTES + -self.whole.data_ptr() % 256 + offset
        self.bytes = self.whole[self.start : self.start + size]
        self.pointer = self.whole.data_ptr() + self.start

    def guards_intact(self) -> bool:
        below, above = self.whole[: self.start], self.whole[self.start + len(self.bytes) :]
        return bool((below == POISON).all() and (above == POISON).all())


def strides_of(shape: Sequence[int], layout: str) -> list[int]:
    if layout == "expanded":  # As the gradient of `y.sum()`.
        return [0] * len(shape)
    if layout == "planar" and len(shape) > 1:  # N,C,H,W in memory, or a transposed matrix.
        axis = int(len(shape) > 2)
        return list(torch.empty(shape, device="meta").movedim(-1, axis).contiguous().movedim(axis, -1).stride())
    if layout == "sliced":  # Cut from a larger tensor, with gaps that keep its rows' alignment.
        shape = [size + 1 for size in shape[:-1]] + [size + 8 for size in shape[-1:]]
    return list(torch.empty(shape, device="meta").stride())


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The elements from a tensor's first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def allocate(shape: Sequence[int], dtype: torch.dtype, device: str, layout: str = "dense") -> tuple[Block, Tensor]:
    assert layout in LAYOUTS
    strides = strides_of(shape, layout)
    block = Block(span(shape, strides) * dtype.itemsize, device, dtype.itemsize if layout == "misaligned" else 0)
    return block, block.bytes.view(dtype).as_strided(shape, strides)
