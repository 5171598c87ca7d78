"""Stands for `apex.contrib.groupbn`."""

from spotweld.apex.contrib.groupbn.batch_norm import BatchNorm2d_NHWC

__all__ = ["BatchNorm2d_NHWC"]
