"""Stands for `apex.contrib.cudnn_gbn`."""

from __future__ import annotations

from torch import Tensor

from spotweld._fuse.primitives.operands import autocast
from spotweld.apex.contrib._norm import RankGroupNorm, world_rank
from spotweld.nn._arguments import require_image, require_positive

__all__ = ["GroupBatchNorm2d"]


class GroupBatchNorm2d(RankGroupNorm):
    """A batch norm over `group_size` consecutive ranks. Under autocast its result has autocast's type."""

    def __init__(
        self,
        num_features: int,
        group_size: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        require_positive("GroupBatchNorm2d", num_features=num_features, group_size=group_size)
        super().__init__(int(group_size), num_features, eps, momentum, affine, track_running_stats)
        self.group_size = group_size
        self.group_id, self.group_rank = divmod(world_rank(), group_size)

    def forward(self, input: Tensor) -> Tensor:
        require_image("GroupBatchNorm2d", input)
        return self._normalize(autocast(input))
