"""Stands for `apex.contrib.bottleneck`."""

from spotweld.apex.contrib.bottleneck.bottleneck import Bottleneck

__all__ = ["Bottleneck"]
