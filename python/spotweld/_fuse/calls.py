"""What a trace needs to know about a PyTorch call without making it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from spotweld import _torch
from spotweld._fuse.primitives import norm, operands, rows

# Questions that a trace answers, and the property of the forward's tensors that decides each answer.
QUERIES = dict.fromkeys(("dim", "ndim", "ndimension"), "ndim")
QUERIES |= dict.fromkeys(("__len__", "numel", "shape", "size"), "shape")

DROPOUTS = {functional.dropout, functional.dropout1d, functional.dropout2d}
# Methods that give a tensor, and that no operator of the same name describes.
_TENSOR_METHODS = {"__getitem__", "__pow__", "__rdiv__", "__rpow__", "__rsub__", "bfloat16", "double", "float", "half"}


# Norm layers are single ops. Their tensors are operands too, so that a plan knows them as its inputs.


def batch_norm_layer(module: nn.Module, x: Tensor, *_state: Tensor | None) -> Any:
    return type(module).forward(module, x)


def frozen_norm_layer(module: nn.Module, x: Tensor, *_state: Tensor | None) -> Any:
    return type(module).forward(module, x)


def sync_norm_layer(module: nn.Module, input: Tensor, *_state: Tensor | None) -> Any:
    """Its own forward would make other collectives than the ranks that run it in a plan."""
    group = norm.sync_group(module) if module.training else None
    return type(module).forward(module, input) if group is None else norm.batch_norm(module, input, group)


LAYERS = {batch_norm_layer, frozen_norm_layer, sync_norm_layer}
# Ops whose result has the shape of their first operand, so that a trace need not run them to learn it.
KEEP_SHAPE = {*LAYERS, norm.normalize, rows.add_row, functional.batch_norm, functional.relu}
KEEP_SHAPE |= {operands.autocast, operands.check_residual}


def norm_layer(module: nn.Module) -> Callable[..., Any] | None:
    """The op that a module is recorded as, if it is not traced into. A subclass may hide anything, so none counts."""
    kind = type(module)
    if kind in (nn.BatchNorm1d, nn.BatchNorm2d) and kind.forward.__module__ == nn.BatchNorm2d.__module__:
        return batch_norm_layer
    if kind is nn.SyncBatchNorm and kind.forward.__module__ == kind.__module__:
        return sync_norm_layer
    if kind.__name__ == "FrozenBatchNorm2d" and kind.__module__ == kind.forward.__module__ == "torchvision.ops.misc":
        return frozen_norm_layer
    return None


def plain_forward(module: nn.Module) -> Callable[..., Any]:
    """What a fused module runs where it runs in PyTorch."""
    return sync_norm_layer if type(module) is nn.SyncBatchNorm else type(module).forward


def name(function: Any) -> str:
    """A property such as `shape` arrives as its getter."""
    return str(function.__self__.__name__ if function.__name__ == "__get__" else function.__name__)


def is_identity(function: Callable[..., Any], kwargs: Mapping[str, Any]) -> bool:
    return function in DROPOUTS and 0 <= kwargs["p"] <= 1 and not (kwargs["training"] and kwargs["p"])


def is_in_place(name: str, kwargs: Mapping[str, Any]) -> bool:
    return bool(kwargs.get("inplace")) or (name.endswith("_") and not name.endswith("__"))


@functools.cache
def returns_tensor(function: Callable[..., Any]) -> bool:
    """Whether every call gives exactly one tensor."""
    if function in KEEP_SHAPE or function is rows.take_rows or function.__name__ in _TENSOR_METHODS:
        return True
    if getattr(function, "__module__", None) == functional.__name__:
        annotated = function.__annotations__.get("return")
        if annotated is not None:
            return annotated in (Tensor, "Tensor")
    schemas = _torch.schemas(f"aten::{function.__name__}")
    results = {
        tuple(str(result.type) for result in schema.returns)
        for schema in schemas
        if any("Tensor" in str(argument.type) and not argument.is_out for argument in schema.arguments)
    }
    return results == {("Tensor",)}
