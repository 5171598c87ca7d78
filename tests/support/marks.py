"""Marks, and tables of named test parameters."""

from typing import Any

import pytest
import torch

NEEDS_TORCHSCRIPT = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")


class sanitized(tuple):
    """Parameters that also run under compute-sanitizer."""

    def __new__(cls, *values: Any) -> "sanitized":
        return super().__new__(cls, values)


def named(**rows: tuple[Any, ...]) -> list[Any]:
    return [
        pytest.param(*row, id=name, marks=[pytest.mark.sanitize] if isinstance(row, sanitized) else [])
        for name, row in rows.items()
    ]
