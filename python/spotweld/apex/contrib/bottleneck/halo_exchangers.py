"""Stands for `apex.contrib.bottleneck.halo_exchangers`. Left is the lower rank, which has the rows above."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed import ProcessGroup

from spotweld import _buckets, _ranks
from spotweld._ranks import Arrival
from spotweld.nn._halo import outside_traces

__all__ = [
    "HaloExchanger",
    "HaloExchangerAllGather",
    "HaloExchangerNoComm",
    "HaloExchangerPeer",
    "HaloExchangerSendRecv",
    "HaloPadder",
]


def _new_stream(_exchanger: object) -> torch.cuda.Stream | None:
    return torch.cuda.Stream() if torch.cuda.is_available() else None  # type: ignore[no-untyped-call]


class HaloExchanger:
    """A rank's place among the global `ranks`. A subclass adds `left_right_halo_exchange`."""

    def __init__(self, ranks: Sequence[int], rank_in_group: int) -> None:
        if not 0 <= rank_in_group < len(ranks):
            raise ValueError(f"{type(self).__name__}: rank_in_group must be a position in {ranks}, got {rank_in_group}")
        self.ranks, self.rank_in_group, self.group_size = ranks, rank_in_group, len(ranks)
        left, right = _ranks.neighbours(ranks, rank_in_group)
        self.left_rank, self.right_rank = -1 if left is None else left, -1 if right is None else right
        self.left_zero, self.right_zero = left is None, right is None
        self.wrap_around_left_rank_in_group = (rank_in_group - 1) % len(ranks)
        self.wrap_around_right_rank_in_group = (rank_in_group + 1) % len(ranks)

    # For subclasses, and made at their first use. The exchangers here leave streams to torch.distributed.
    stream1, stream2, stream3 = (functools.cached_property(_new_stream) for _ in range(3))

    def __deepcopy__(self, memo: dict[int, Any]) -> HaloExchanger:
        """Neither a group nor a stream can be copied, so a block's copy shares its exchanger."""
        return self


class _Asynchronous(HaloExchanger):
    _start: Callable[[Tensor, Tensor], Arrival]

    def left_right_halo_exchange(
        self,
        left_output_halo: Tensor,
        right_output_halo: Tensor,
        left_input_halo: Tensor | None = None,
        right_input_halo: Tensor | None = None,
    ) -> tuple[Tensor, Tensor] | None:
        """Returns what the left and the right neighbour sent, or writes that to the last two arguments."""
        name, left, right = type(self).__name__, left_output_halo.detach(), right_output_halo.detach()
        if (left_input_halo is None) != (right_input_halo is None):
            raise TypeError(f"{name}: expected both input halos or neither")
        for halo in (right, left_input_halo, right_input_halo):
            if halo is not None and (halo.shape, halo.dtype, halo.device) != (left.shape, left.dtype, left.device):
                raise ValueError(
                    f"{name}: all halos must be like the first, {left.dtype} {tuple(left.shape)} on {left.device}; "
                    f"got {halo.dtype} {tuple(halo.shape)} on {halo.device}"
                )
        _buckets.hold()  # The caller may do the same in a backward of its own.
        from_left, from_right = self._start(left, right)()
        if left_input_halo is None or right_input_halo is None:
            return torch.empty_like(right).copy_(from_left), torch.empty_like(left).copy_(from_right)
        left_input_halo.copy_(from_left)
        right_input_halo.copy_(from_right)
        return None


class HaloExchangerNoComm(_Asynchronous):
    """Swaps a rank's own two halos. The results are wrong: it only shows the time without communication."""

    def _start(self, left: Tensor, right: Tensor) -> Arrival:
        halos = right.clone(), left.clone()
        return lambda: halos


class HaloExchangerAllGather(_Asynchronous):
    """Gathers the halos of all ranks of the process group `comm`."""

    def __init__(self, ranks: Sequence[int], rank_in_group: int, comm: ProcessGroup | None) -> None:
        super().__init__(ranks, rank_in_group)
        group = comm or _world(self)
        if not isinstance(group, ProcessGroup) or (group.size(), group.rank()) != (len(ranks), rank_in_group):
            raise ValueError(
                f"HaloExchangerAllGather: comm must be a group of {len(ranks)} in which this is rank {rank_in_group}"
            )
        self.comm = group

    def _start(self, left: Tensor, right: Tensor) -> Arrival:
        message = torch.stack((left, right)).contiguous()
        gathered = message.new_empty(self.group_size, *message.shape)
        work = _ranks.all_gather(self.comm, message.view(-1), gathered.view(-1), async_op=True)

        def arrive() -> tuple[Tensor, Tensor]:
            work.wait()
            return (
                torch.zeros_like(message[1]) if self.left_zero else gathered[self.rank_in_group - 1, 1],
                torch.zeros_like(message[0]) if self.right_zero else gathered[self.rank_in_group + 1, 0],
            )

        return arrive


class HaloExchangerSendRecv(_Asynchronous):
    """Sends to the two neighbours, over the default process group."""

    def __init__(self, ranks: Sequence[int], rank_in_group: int) -> None:
        super().__init__(ranks, rank_in_group)
        if (rank := _world(self).rank()) != ranks[rank_in_group]:
            raise ValueError(f"{type(self).__name__}: this is rank {rank}, not number {rank_in_group} of {ranks}")

    def _start(self, left: Tensor, right: Tensor) -> Arrival:
        return _ranks.send_halos(_world(self), _ranks.neighbours(self.ranks, self.rank_in_group), left, right)


class HaloExchangerPeer(HaloExchangerSendRecv):
    """The same as `HaloExchangerSendRecv`. Its other arguments have no effect."""

    def __init__(
        self, ranks: Sequence[int], rank_in_group: int, peer_pool: object, explicit_nhwc: bool, numSM: int = 0
    ) -> None:
        super().__init__(ranks, rank_in_group)
        self.peer_pool, self.explicit_nhwc, self.numSM = peer_pool, explicit_nhwc, numSM


def _world(exchanger: HaloExchanger) -> ProcessGroup:
    world = _ranks.world()
    if world is None:
        raise RuntimeError(f"{type(exchanger).__name__}: torch.distributed.init_process_group() must be called first")
    return world


def start_exchange(exchanger: Any, left: Tensor, right: Tensor) -> Arrival:
    """Starts an exchange. One of the caller's own making has ended by the time this returns."""
    exchange = exchanger.left_right_halo_exchange
    if getattr(exchange, "__func__", None) is _Asynchronous.left_right_halo_exchange:
        return exchanger._start(left, right)  # type: ignore[no-any-return]
    _buckets.require_held()
    halos = exchange(left.contiguous(), right.contiguous())
    return lambda: halos


class HaloPadder:
    """Pads a slab with its neighbours' edges, or zeros at the image's. The padding is there after `wait`."""

    def __init__(self, halo_ex: HaloExchanger) -> None:
        self.halo_ex = halo_ex
        self._pending: list[tuple[Arrival, Sequence[Tensor]]] = []

    def __call__(self, y: Tensor, half_halo: int, explicit_nhwc: bool, H_split: bool) -> Tensor:
        axis = (1 if explicit_nhwc else 2) + (0 if H_split else 1)
        if y.dim() != 4 or not 0 <= half_halo <= y.shape[axis]:
            raise ValueError(
                f"HaloPadder: expected a 4D tensor with a halo's {half_halo} elements along axis {axis}, "
                f"got shape {tuple(y.shape)}"
            )
        return outside_traces(self._pad, y, axis, half_halo)

    def _pad(self, y: Tensor, axis: int, size: int) -> Tensor:
        _buckets.hold()
        return _Pad.apply(self, y, axis, size)  # type: ignore[no-any-return]

    def wait(self) -> None:
        while self._pending:
            arrival, margins = self._pending.pop(0)
            for margin, halo in zip(margins, arrival(), strict=True):
                margin.copy_(halo)


def _edges(x: Tensor, axis: int, size: int) -> tuple[Tensor, Tensor]:
    return x.narrow(axis, 0, size), x.narrow(axis, x.shape[axis] - size, size)


class _Pad(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, padder: HaloPadder, y: Tensor, axis: int, size: int) -> Tensor:
        ctx.settings = padder.halo_ex, axis, size
        arrival = start_exchange(padder.halo_ex, *_edges(y.detach(), axis, size))
        padded = torch.constant_pad_nd(y, (0, 0) * (3 - axis) + (size, size))
        padder._pending.append((arrival, _edges(padded.data, axis, size)))
        return padded

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, padded: Tensor) -> tuple[Tensor | None, ...]:
        exchanger, axis, size = ctx.settings
        arrival = start_exchange(exchanger, *_edges(padded, axis, size))
        y = padded.narrow(axis, size, padded.shape[axis] - 2 * size).clone()
        for edge, halo in zip(_edges(y, axis, size), arrival(), strict=True):
            edge += halo
        return None, y, None, None
