"""Stands for `apex.contrib.bottleneck.bottleneck`."""

from spotweld.apex.contrib.bottleneck._block import Bottleneck, FrozenBatchNorm2d, bottleneck_function, conv1x1, conv3x3
from spotweld.apex.contrib.bottleneck._spatial import SpatialBottleneck, spatial_bottleneck_function

__all__ = [
    "Bottleneck",
    "FrozenBatchNorm2d",
    "SpatialBottleneck",
    "bottleneck_function",
    "conv1x1",
    "conv3x3",
    "spatial_bottleneck_function",
]
