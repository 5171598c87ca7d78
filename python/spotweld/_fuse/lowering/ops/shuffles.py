"""Padding, and moving channels into pixels and back."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch.nn import functional

from spotweld import _torch
from spotweld._fuse.lowering.builder import Builder, Value
from spotweld._fuse.lowering.ops.common import lowers, require, require_float
from spotweld._fuse.lowering.ops.formats import IMAGE, elementwise_order, image_format, probe
from spotweld.graph import Tensor


@lowers(functional.pad, _torch.pad)
def pad(b: Builder, input: Value, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Value:
    require_float(input, 3, 4, 5)
    require(not value, "it pads with another number than zero")
    sides = 2 * (input.rank - 2)
    require(len(pad) in (range(2, 2 * input.rank + 1, 2) if mode == "constant" else [sides]))
    require(all(type(amount) is int for amount in pad))
    require(min(pad) >= 0, "it cuts elements off")
    amounts = (*pad, *[0] * (2 * input.rank - len(pad)))[::-1]
    if mode == "constant":
        order = image_format(input) if any(pad) else elementwise_order(input)  # That is a clone.
        return b.result(b.add("pad", input, before=amounts[1::2], after=amounts[::2]), order, input)
    require(mode in ("reflect", "replicate", "circular"))
    y = b.add("pad", input, before=amounts[1::2], after=amounts[::2], mode=mode)
    dtype, order = probe(b, input, functional.pad, (1,) * sides, mode)
    return b.result(y if dtype == input.dtype else b.add("copy", y, dtype=dtype), order, input)


def _shuffle(b: Builder, x: Value, split: Sequence[int], axes: Sequence[int], merged: Sequence[int]) -> Tensor:
    """The sizes are channels-last, as they are in a plan, so that only one step moves elements."""
    y = b.add("reshape", b.add("transpose", x, axes=IMAGE), shape=split)
    y = b.add("reshape", b.add("transpose", y, axes=axes), shape=merged)
    return b.add("transpose", y, axes=(0, 3, 1, 2))


@lowers(torch.pixel_shuffle)
def pixel_shuffle(b: Builder, input: Value, upscale_factor: int) -> Value:
    require_float(input, 4)
    (n, c, h, w), r = input.shape, upscale_factor
    require(type(r) is int and r > 0 and c % (r * r) == 0)
    y = _shuffle(b, input, (n, h, w, -1, r, r), (0, 1, 4, 2, 5, 3), (n, h * r, w * r, -1))
    return b.result(y, probe(b, input, torch.pixel_shuffle, 2)[1], input)


@lowers(torch.pixel_unshuffle)
def pixel_unshuffle(b: Builder, input: Value, downscale_factor: int) -> Value:
    require_float(input, 4)
    (n, c, h, w), r = input.shape, downscale_factor
    require(type(r) is int and r > 0 and h % r == 0 and w % r == 0)
    y = _shuffle(b, input, (n, h // r, r, w // r, r, c), (0, 1, 3, 5, 2, 4), (n, h // r, w // r, -1))
    return b.result(y, probe(b, input, torch.pixel_unshuffle, 2)[1], input)
