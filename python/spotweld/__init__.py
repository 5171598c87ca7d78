"""Spotweld fuses convolutions with the norms, adds and activations around them."""

from __future__ import annotations

import importlib
import os
import sys
from typing import TYPE_CHECKING

from spotweld import _core
from spotweld._core import Error
from spotweld._plan import Plan, TensorInfo, load
from spotweld.graph import Graph, Tensor

if TYPE_CHECKING:
    from spotweld import apex as apex
    from spotweld import nn as nn
    from spotweld._fuse import disabled, explain, export, fuse, quantize, unfuse, verify

__all__ = [
    "Error",
    "Graph",
    "Plan",
    "Tensor",
    "TensorInfo",
    "__version__",
    "disabled",
    "explain",
    "export",
    "fuse",
    "load",
    "quantize",
    "unfuse",
    "verify",
]
__version__ = _core.version

_core.set_nvrtc_folders(
    [
        folder
        for wheel in ("cu13", "cuda_nvrtc")
        for root in sys.path
        if os.path.isdir(folder := os.path.join(root, "nvidia", wheel, "lib"))
    ]
)


def __getattr__(name: str) -> object:
    # These need PyTorch, which `import spotweld` does not.
    if name in ("disabled", "explain", "export", "fuse", "quantize", "unfuse", "verify"):
        from spotweld import _fuse

        return getattr(_fuse, name)
    if name in ("apex", "nn"):
        return importlib.import_module(f"spotweld.{name}")
    raise AttributeError(f"module 'spotweld' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
