"""A 3x3 convolution of an image that is split by rows over ranks.

It is linear, so each rank convolves its slab as if it lay between zeros, and afterwards adds what its neighbours' edge
rows, the *halos*, contribute. They travel meanwhile, and their gradients return during that convolution's backward.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from spotweld import _buckets, _core, _torch
from spotweld._fuse.deferral import tape
from spotweld._fuse.primitives.rows import add_row, take_rows
from spotweld._ranks import Arrival

# Starts sending one tensor to the rank above and one to the rank below.
Send = Callable[[Tensor, Tensor], Arrival]


def outside_traces(function: Callable[..., Tensor], *args: Any) -> Tensor:
    """Calls a function that talks to other ranks, which neither `fuse` nor a compiler may record."""
    if torch.compiler.is_compiling():
        function = torch.compiler.disable(function)  # type: ignore[no-untyped-call]
    elif running := tape.active():
        with running.suspended():
            return function(*args)
    return function(*args)


def with_edges(slab: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The slab, its first row and its last. All are results of one plan, which then also adds their gradients."""
    return take_rows(slab), take_rows(slab, 0, 1), take_rows(slab, -1)


def convolve(
    send: Send, interior: Callable[[Tensor], Tensor], slab: Tensor, first: Tensor, last: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """`interior(slab)`, and the halos from above and below that arrived meanwhile."""
    _buckets.hold()
    transfer = _Transfer(send)
    slab = _Depart.apply(transfer, slab, first, last)
    return _Arrive.apply(transfer, slab.grad_fn, interior(slab))  # type: ignore[no-any-return]


def mend_seams(y: Tensor, weight: Tensor, stride: int, above: Tensor | None, below: Tensor | None) -> Tensor:
    """Adds the halos' share to the first and the last row of the interior's result."""
    for halo, tap, index in ((above, 0, 0), (below, 2, -1)):
        if halo is not None:
            y = add_row(y, torch.conv2d(halo, take_rows(weight, tap, tap + 1), None, (1, stride), (0, 1)), index)
    return y


@dataclass
class _Transfer:
    """Rows travel as N,1,W,C, whatever a rank's layout."""

    send: Send
    arrival: Arrival | None = None

    def start(self, up: Tensor, down: Tensor) -> None:
        self.arrival = self.send(up.permute(0, 2, 3, 1), down.permute(0, 2, 3, 1))

    def finish(self) -> list[Tensor]:
        arrival, self.arrival = self.arrival, None
        assert arrival is not None
        return [halo.permute(0, 3, 1, 2) for halo in arrival()]


# The slab passes through both of these, so that autograd runs the interior's backward between theirs.


class _Depart(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, transfer: _Transfer, slab: Tensor, first: Tensor, last: Tensor) -> Tensor:
        ctx.transfer = transfer
        transfer.start(first, last)
        return slab

    @staticmethod
    def backward(ctx: Any, slab: Tensor) -> tuple[Tensor | None, ...]:
        return None, slab, *ctx.transfer.finish()


class _Arrive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, transfer: _Transfer, departure: Any, y: Tensor) -> tuple[Tensor, ...]:
        ctx.transfer, ctx.departure = transfer, departure
        halos = transfer.finish()
        if departure is None:
            ctx.mark_non_differentiable(*halos)
        return y, *halos

    @staticmethod
    def backward(ctx: Any, y: Tensor, above: Tensor, below: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise _core.Error("backward: an exchange of halos has no second derivatives, so create_graph must be False")
        # A backward pass that stops at the convolution's weight would never wait for them.
        if ctx.departure is not None and _torch.is_wanted(ctx.departure):
            ctx.transfer.start(above, below)
        return None, None, y
