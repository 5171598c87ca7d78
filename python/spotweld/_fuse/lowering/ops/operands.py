"""The lowerings of the checks and conversions that Spotweld's own layers make."""

from __future__ import annotations

import torch

from spotweld._fuse.lowering.builder import Builder, Value
from spotweld._fuse.lowering.ops.common import VIEWS, lowers, require, require_float
from spotweld._fuse.lowering.ops.views import alias
from spotweld._fuse.primitives import operands


@lowers(operands.check_residual, kind=VIEWS)
def check_residual(b: Builder, residual: Value, x: Value, layer: str) -> Value:
    require_float(residual)
    require(residual.shape == x.shape)
    return alias(b, residual)


@lowers(operands.autocast, kind=VIEWS)
def autocast(b: Builder, x: Value) -> Value:
    require_float(x)
    return alias(b, x, b.autocast if x.dtype == torch.float32 else None)
