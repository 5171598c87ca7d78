"""All that a plan needs to know about an input before it runs."""

from __future__ import annotations

from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from spotweld._fuse.program import Refusal

TENSOR_ALIGNMENT = 16
Sizes = tuple[int, ...]
properties = attrgetter("shape", "dtype", "device", "requires_grad")


class Outline(NamedTuple):
    shape: Sizes
    strides: Sizes
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    address: int  # Only its alignment counts, and whether two are equal.

    @property
    def is_aligned(self) -> bool:
        return self.address % TENSOR_ALIGNMENT == 0


def made_up(register: int, like: Any, device: torch.device, requires_grad: bool) -> Outline:
    """For a tensor that does not exist yet, with the shape, the strides and the type of `like`."""
    address = TENSOR_ALIGNMENT * (1 + register)  # Aligned, and no other's.
    return Outline(tuple(like.shape), like.strides, like.dtype, device, requires_grad, address)


def outline(tensor: Any) -> Outline:
    """Refuses a tensor that a plan cannot read. A compiler, whose tensors have no memory, brings its own outlines."""
    if type(tensor) is Outline:
        return tensor
    if type(tensor) not in (Tensor, nn.Parameter):
        raise Refusal(f"an operand is not a plain tensor ({type(tensor).__name__})")
    if not is_strided(tensor):
        raise Refusal("an operand is sparse, nested or lazily negated")
    shape, address = tuple(tensor.shape), tensor.data_ptr()
    return Outline(shape, tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad, address)


def is_strided(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_neg())
