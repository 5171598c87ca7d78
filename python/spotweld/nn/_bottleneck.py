"""ResNet's bottleneck block."""

from __future__ import annotations

import functools

import torch
from torch import Tensor, nn
from torch.types import Device

from spotweld.nn._arguments import require_flags, require_positive
from spotweld.nn._batch_norm import FrozenBatchNorm2d
from spotweld.nn._layer import Layer


class Bottleneck(Layer):
    """1x1, 3x3 and 1x1 convolutions, each with a norm, around a shortcut. It has torchvision's keys.

    The stride is on the 3x3, or with `stride_in_1x1` on the first 1x1. With `frozen_norm` the norms never train.
    `projection` puts a 1x1 convolution and a norm on the shortcut, by default only if the block changes the shape.
    """

    def __init__(
        self,
        in_channels: int,
        bottleneck_channels: int,
        out_channels: int,
        stride: int = 1,
        *,
        stride_in_1x1: bool = False,
        frozen_norm: bool = False,
        projection: bool | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        name, width = type(self).__name__, bottleneck_channels
        require_positive(name, in_channels=in_channels, bottleneck_channels=width, out_channels=out_channels)
        require_positive(name, stride=stride)
        reshapes = stride != 1 or in_channels != out_channels
        projection = reshapes if projection is None else projection
        require_flags(name, stride_in_1x1=stride_in_1x1, frozen_norm=frozen_norm, projection=projection)
        if reshapes and not projection:
            raise ValueError(
                f"{name}: from {in_channels} to {out_channels} channels at stride {stride}, "
                "the shortcut needs a projection"
            )
        super().__init__()
        conv = functools.partial(nn.Conv2d, bias=False, device=device, dtype=dtype)
        norm = functools.partial(FrozenBatchNorm2d if frozen_norm else nn.BatchNorm2d, device=device, dtype=dtype)
        first, second = (int(stride), 1) if stride_in_1x1 else (1, int(stride))
        self.conv1, self.bn1 = conv(in_channels, width, 1, first), norm(width)
        self.conv2, self.bn2 = conv(width, width, 3, second, padding=1), norm(width)
        self.conv3, self.bn3 = conv(width, out_channels, 1), norm(out_channels)
        self.downsample: nn.Module | None = None
        if projection:
            self.downsample = nn.Sequential(conv(in_channels, out_channels, 1, int(stride)), norm(out_channels))

    def forward(self, x: Tensor) -> Tensor:
        y = torch.relu(self.bn1(self.conv1(x)))
        y = torch.relu(self.bn2(self.conv2(y)))
        y = self.bn3(self.conv3(y))
        return torch.relu(y + (x if self.downsample is None else self.downsample(x)))
