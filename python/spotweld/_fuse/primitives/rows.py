"""Ops on an N,C,H,W-shaped image's rows. A trace records each as one op, and so needs no height."""

from __future__ import annotations

from torch import Tensor
from torch.nn import functional
from torch.overrides import handle_torch_function, has_torch_function_unary


def take_rows(x: Tensor, start: int | None = None, stop: int | None = None) -> Tensor:
    """A copy of `x[:, :, start:stop]`."""
    if has_torch_function_unary(x):
        return handle_torch_function(take_rows, (x,), x, start, stop)
    return x[:, :, start:stop].clone()


def add_row(x: Tensor, row: Tensor, index: int) -> Tensor:
    """`x`, with an image of one row added to its row `index`."""
    if has_torch_function_unary(x):
        return handle_torch_function(add_row, (x,), x, row, index)
    above = index % x.shape[2]
    return x + functional.pad(row, (0, 0, above, x.shape[2] - 1 - above))
