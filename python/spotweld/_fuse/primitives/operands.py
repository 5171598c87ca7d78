"""How Spotweld's own layers prepare an operand.

A forward that asked for a tensor's type could not be traced, and one that asked for its shape would be traced again for
every size. So these are ops, which a trace records and a plan absorbs.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary


def check_residual(residual: Tensor, x: Tensor, layer: str) -> Tensor:
    """Returns `residual` if it can be added to the norm of `x`. Call it first, so that an error changes no state."""
    if not isinstance(residual, (Tensor, torch.fx.Proxy)):
        raise TypeError(f"{layer}: expected the residual to be a tensor, got {type(residual).__name__}")
    if has_torch_function_unary(residual):
        return handle_torch_function(check_residual, (residual,), residual, x, layer)
    if residual.shape != x.shape or residual.device != x.device or not residual.is_floating_point():
        raise ValueError(
            f"{layer}: expected a floating residual of shape {tuple(x.shape)} on {x.device}, "
            f"got {residual.dtype} of shape {tuple(residual.shape)} on {residual.device}"
        )
    return residual


def autocast(x: Tensor) -> Tensor:
    """Narrows an fp32 tensor to autocast's type."""
    if not (torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu")):
        return x
    if has_torch_function_unary(x):
        return handle_torch_function(autocast, (x,), x)
    device = x.device.type
    if device in ("cpu", "cuda") and torch.is_autocast_enabled(device) and x.dtype == torch.float32:
        return x.to(torch.get_autocast_dtype(device))
    return x
