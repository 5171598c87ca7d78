"""Stands for `apex.contrib.peer_memory`, as far as `HaloExchangerPeer` needs it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NoReturn

__all__ = ["PeerMemoryPool"]


class PeerMemoryPool:
    """Holds no memory: halos travel through `torch.distributed`, and NCCL maps its peers' memory itself."""

    def __init__(self, static_size: int, dynamic_size: int, peer_ranks: Sequence[int] | None = None) -> None:
        self.static_size, self.dynamic_size, self.peer_ranks = static_size, dynamic_size, peer_ranks

    def reset(self) -> None:
        """There is nothing to free."""

    def allocate_peer_tensors(self, *_args: object, **_kwargs: object) -> NoReturn:
        raise NotImplementedError(
            "PeerMemoryPool: it only stands in as an argument of HaloExchangerPeer, and has no memory to share"
        )
