"""PyTorch's ops in terms of the core's. Each has PyTorch's signature, and refuses whatever PyTorch would reject."""

from spotweld._fuse.ops import activations, arithmetic, contractions, norms, operands, pooling, slabs, views  # noqa: F401
from spotweld._fuse.ops.aliases import end_without_aliases
from spotweld._fuse.ops.common import HEAVY, LOWERINGS, VIEWS
from spotweld._fuse.ops.contractions import capability

__all__ = ["HEAVY", "LOWERINGS", "VIEWS", "capability", "end_without_aliases"]
