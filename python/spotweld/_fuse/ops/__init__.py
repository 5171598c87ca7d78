"""PyTorch's ops in terms of the core's. Each has PyTorch's signature, and refuses whatever PyTorch would reject."""

from spotweld._fuse.ops import contractions, norms, pointwise, pooling, views
from spotweld._fuse.ops.common import HEAVY, LOWERINGS, VIEWS
from spotweld._fuse.ops.contractions import capability

__all__ = ["HEAVY", "LOWERINGS", "VIEWS", "capability", "contractions", "norms", "pointwise", "pooling", "views"]
