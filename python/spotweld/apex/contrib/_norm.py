"""What Apex's two batch norms share."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from spotweld import _ranks, _torch
from spotweld._fuse.primitives import norm
from spotweld.nn._layer import Layer


class RankGroupNorm(Layer, _torch.BatchNorm):
    """Takes its statistics from a block of consecutive ranks, and averages its parameters' gradients over them."""

    def __init__(self, ranks: int, *args: Any) -> None:
        super().__init__(*args)
        self._ranks = ranks
        self._group = _ranks.aligned_group(ranks)

    def _normalize(self, x: Tensor) -> Tensor:
        return norm.batch_norm(self, x, self._group, average_gradients=True, allow_single=True)

    # A group cannot be pickled, but its size is enough to find it again.

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_group": None}  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "_group": _ranks.aligned_group(state["_ranks"])})  # type: ignore[no-untyped-call]


def world_rank() -> int:
    world = _ranks.world()
    return world.rank() if world else 0
