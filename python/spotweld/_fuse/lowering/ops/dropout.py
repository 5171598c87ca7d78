"""The lowerings of dropout."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from spotweld._fuse.lowering.builder import Builder, Value
from spotweld._fuse.lowering.ops.common import DRAWING, Lowering, lowers, require, require_float, require_number
from spotweld._fuse.lowering.ops.formats import elementwise_result, is_dense
from spotweld._fuse.primitives import dropout

_RANKS = {functional.dropout: (), functional.dropout1d: (3,), functional.dropout2d: (4,)}


@lowers(dropout.drop)
def drop(b: Builder, x: Value, noise: Value, p: float, inplace: bool) -> Value:
    y = b.add("mul", x, noise)
    y = b.add("mul", y, 1 / (1 - p)) if noise.dtype == torch.bool else y
    return b.save(elementwise_result(b, y, (x, noise), inplace), noise)


def _is_aligned(b: Builder, x: Value) -> bool:
    """Whether PyTorch's tensor would be sure to start where a new one does."""
    whole = x
    while whole.base:
        whole = whole.base
    return math.prod(whole.shape) == math.prod(x.shape) and b.is_aligned(whole)


def _dropout(function: Callable[..., Any]) -> Lowering:
    def lowering(b: Builder, input: Value, p: float = 0.5, training: bool = True, inplace: bool = False) -> Value:
        require_float(input, *_RANKS[function])
        require_number(p)
        require(training and 0 < p < 1, "it draws nothing")
        draw = dropout.Draw.of(function, input, b.device, p, inplace)
        # The fused kernel deals its random numbers to vectors, if its operand is dense and aligned.
        may_differ = draw.is_mask and is_dense(input, input.memory_order) and not _is_aligned(b, input)
        require(not may_differ, "its mask depends on its operand's address")
        return drop(b, input, b.noise(draw), p, inplace)

    return lowering


for _function in _RANKS:
    lowers(_function, kind=DRAWING)(_dropout(_function))
