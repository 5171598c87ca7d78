"""Stands for `apex.contrib.bottleneck.bottleneck`."""

from spotweld.apex.contrib.bottleneck._block import Bottleneck, FrozenBatchNorm2d, bottleneck_function, conv1x1, conv3x3

__all__ = ["Bottleneck", "FrozenBatchNorm2d", "bottleneck_function", "conv1x1", "conv3x3"]
