"""Layers that run on fused kernels by themselves, and join the plan around them in a fused model."""

from spotweld.nn._batch_norm import BatchNorm2d
from spotweld.nn._bottleneck import Bottleneck
from spotweld.nn._mlp import MLP
from spotweld.nn._spatial import SpatialBottleneck

__all__ = ["MLP", "BatchNorm2d", "Bottleneck", "SpatialBottleneck"]
