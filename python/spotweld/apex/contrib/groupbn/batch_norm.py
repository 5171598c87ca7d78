"""Stands for `apex.contrib.groupbn.batch_norm`."""

from __future__ import annotations

from torch import Tensor

from spotweld._fuse.primitives.operands import check_residual
from spotweld.apex.contrib._norm import RankGroupNorm, world_rank
from spotweld.nn._arguments import require_image, require_positive
from spotweld.nn._batch_norm import ConversionGuard

__all__ = ["BatchNorm2d_NHWC"]

_NAME = "BatchNorm2d_NHWC"


class BatchNorm2d_NHWC(RankGroupNorm):
    """`bn(x)`, `relu(bn(x))` or `relu(bn(x) + z)` for tensors of shape (N, H, W, C), over `bn_group` ranks.

    The last three arguments tune Apex's launches, and have no effect.
    """

    qconfig = ConversionGuard()

    def __init__(
        self,
        num_features: int,
        fuse_relu: bool = False,
        bn_group: int = 1,
        max_cta_per_sm: int = 2,
        cta_launch_margin: int = 12,
        multi_stream: bool = False,
    ) -> None:
        require_positive(_NAME, num_features=num_features, bn_group=bn_group)
        if max_cta_per_sm <= 0:
            raise AssertionError(f"{_NAME}: max_cta_per_sm must be positive, got {max_cta_per_sm}")
        super().__init__(int(bn_group), num_features)
        self.fuse_relu = fuse_relu
        self.bn_group = bn_group
        self.max_cta_per_sm, self.cta_launch_margin, self.multi_stream = max_cta_per_sm, cta_launch_margin, multi_stream
        self.local_rank = world_rank() if bn_group > 1 else 0

    def forward(self, x: Tensor, z: Tensor | None = None) -> Tensor:
        require_image(_NAME, x, "N, H, W, C")
        if z is not None:
            if not self.fuse_relu:
                raise AssertionError(f"{_NAME}: a residual needs fuse_relu=True")
            z = check_residual(z, x, _NAME)
        y = self._normalize(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        if z is not None:
            y = y + z
        return (y.relu() if self.fuse_relu else y).contiguous()

    def _lost_in_conversion(self) -> str:
        return "its layout and any ReLU; construct it with a bn_group instead"
