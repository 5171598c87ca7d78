"""Dropout in two halves: PyTorch draws the noise before a plan runs, and the plan multiplies by it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from spotweld._fuse import calls
from spotweld._fuse.outline import Outline
from spotweld._fuse.program import Op, Register


class Draw(NamedTuple):
    """Takes from the generator just what PyTorch's dropout takes, since it calls the same kernel on a like tensor."""

    noise: Outline
    p: float
    operand: Outline

    @staticmethod
    def of(function: Callable[..., Any], x: Any, device: torch.device, p: float, inplace: bool) -> Draw:
        """`x` has a shape, strides and a type."""
        shape, is_mask = tuple(x.shape), function is functional.dropout and device.type == "cuda" and not inplace
        if function is not functional.dropout:
            like = torch.empty(*shape[:2], *[1] * (len(shape) - 2), device="meta")
        else:
            like = torch.empty_like(torch.empty_strided(shape, x.strides, device="meta"))
        noise = Outline(tuple(like.shape), like.stride(), torch.bool if is_mask else x.dtype, device, False, 0)
        return Draw(noise, p, Outline(shape, x.strides, x.dtype, device, False, 0))

    @property
    def is_mask(self) -> bool:
        """Whether it is CUDA's fused dropout. Any other's noise is 0 or 1 / (1 - p)."""
        return self.noise.dtype == torch.bool

    def __call__(self) -> Tensor:
        if self.is_mask:
            return torch.native_dropout(_unwritten(self.operand), self.p, True)[1]
        return _unwritten(self.noise).bernoulli_(1 - self.p).div_(1 - self.p)


def _unwritten(like: Outline) -> Tensor:
    return torch.empty_strided(like.shape, like.strides, dtype=like.dtype, device=like.device)


def drop(x: Tensor, noise: Tensor, p: float, inplace: bool) -> Tensor:
    if noise.dtype == torch.bool:  # x * noise * scale, in one kernel.
        return torch.ops.aten.native_dropout_backward(x, noise, 1 / (1 - p))  # type: ignore[no-any-return]
    return x.mul_(noise) if inplace else x * noise


def with_noise(ops: Sequence[Op], start: int) -> list[Op]:
    """The same ops, whose dropouts find their noise in the registers from `start` on, and so draw nothing."""
    registers = itertools.count(start)

    def reading(op: Op, noise: int) -> Op:
        args = Register(op.reads[0]), Register(noise), op.kwargs.get("p", 0.5), op.writes == op.reads[0]
        return replace(op, function=drop, args=args, kwargs={}, reads=[op.reads[0], noise])

    return [reading(op, next(registers)) if op.function in calls.DROPOUTS else op for op in ops]
