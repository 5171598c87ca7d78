"""PyTorch's ops in terms of the core's. Each has PyTorch's signature, and refuses whatever PyTorch would reject.

Importing a module registers its lowerings. `dropout`, `operands` and `rows` lower the functions in the files of the
same names in `primitives`.
"""

from spotweld._fuse.lowering.ops import (  # noqa: F401
    activations,
    arithmetic,
    attention,
    casts,
    conditions,
    contractions,
    dropout,
    functions,
    group_norms,
    interpolation,
    norms,
    operands,
    pieces,
    pooling,
    rows,
    shuffles,
    views,
)
from spotweld._fuse.lowering.ops.aliases import end_without_aliases
from spotweld._fuse.lowering.ops.common import CONTESTED, HEAVY, LOWERINGS, work
from spotweld._fuse.lowering.ops.contractions import is_contraction, tensor_core_types

__all__ = ["CONTESTED", "HEAVY", "LOWERINGS", "end_without_aliases", "is_contraction", "tensor_core_types", "work"]
