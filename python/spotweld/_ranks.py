"""Process groups, and what norms and halos send over them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, distributed
from torch.distributed import ProcessGroup

from spotweld import _buckets, _torch
from spotweld._torch import world as world

# Waits for the halos from the rank above and the rank below. With NCCL it is the current stream that waits.
Arrival = Callable[[], Sequence[Tensor]]

# Each group lasts as long as the one that it was made from.
_aligned: weakref.WeakKeyDictionary[ProcessGroup, dict[int, ProcessGroup]] = weakref.WeakKeyDictionary()

# Newer versions of PyTorch keep the second name only for old code.
_all_gather: Callable[..., Any] = getattr(distributed, "all_gather_single", None) or distributed.all_gather_into_tensor


def aligned_group(size: int) -> ProcessGroup | None:
    """The group of `size` consecutive ranks that holds this one and starts at a multiple of `size`. None for 1.

    Every rank must make the first call with each size.
    """
    if type(size) is not int or size < 1:
        raise ValueError(f"a group's size must be a positive integer, got {size!r}")
    if size == 1:
        return None
    everyone = world()
    if everyone is None:
        raise RuntimeError(f"a group of {size} ranks needs torch.distributed.init_process_group() to be called first")
    if everyone.size() % size:
        raise ValueError(f"a group's size must divide the world's {everyone.size()} ranks, got {size}")
    if size == everyone.size():
        return everyone
    groups = _aligned.setdefault(everyone, {})
    if size not in groups:
        groups[size] = distributed.new_subgroups(size, timeout=_torch.timeout(everyone))[0]
    return groups[size]


def all_gather(group: ProcessGroup, message: Tensor, gathered: Tensor, async_op: bool = False) -> Any:
    """Both tensors are flat. NCCL only queues the work, behind that of the current stream. `async_op` returns it."""
    _buckets.require_held()
    return _all_gather(gathered, message, group, async_op)


def all_gather_integers(group: ProcessGroup, values: Sequence[int], device: torch.device) -> list[list[int]]:
    """Every rank's `values`. They pass through `device` only if the group cannot send from the CPU."""
    cpu = torch.device("cpu")
    message = torch.tensor(values, device=cpu if cpu in _torch.device_types(group) else device)
    gathered = message.new_empty(group.size(), len(values))
    all_gather(group, message, gathered.view(-1))
    return gathered.tolist()


def neighbours(ranks: Sequence[int], position: int) -> tuple[int | None, int | None]:
    return ranks[position - 1] if position > 0 else None, ranks[position + 1] if position + 1 < len(ranks) else None


def send_halos(group: ProcessGroup, peers: Sequence[int | None], up: Tensor, down: Tensor) -> Arrival:
    """Starts an exchange with the global ranks `peers`, above and below. Where there is none, zeros arrive."""
    _buckets.require_held()
    device = up.device
    # Unlike its collectives, gloo's send and recv take only CPU tensors.
    via_cpu = device.type != "cpu" and _torch.backend(group, device).name() == "gloo"
    sent = [halo.contiguous().cpu() if via_cpu else halo.contiguous() for halo in (up, down)]
    received, operations = [], []
    for peer, message, like in zip(peers, sent, sent[::-1], strict=True):
        received.append(like.new_zeros(like.shape) if peer is None else like.new_empty(like.shape))
        if peer is not None and like.numel():
            operations.append(distributed.P2POp(distributed.isend, message, peer, group))
            operations.append(distributed.P2POp(distributed.irecv, received[-1], peer, group))
    works = distributed.batch_isend_irecv(operations) if operations else []

    def arrive() -> list[Tensor]:
        for work in works:
            work.wait()
        operations.clear()  # Until now it kept the messages alive.
        return [halo.to(device) for halo in received]

    return arrive
