"""Apex's fused layers on Spotweld's engine: `spotweld.apex.X` stands for `apex.X`."""

from spotweld.apex import fused_dense, mlp

__all__ = ["fused_dense", "mlp"]
