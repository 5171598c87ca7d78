"""Batch norms."""

from __future__ import annotations

import sys
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.types import Device

from spotweld._core import Error
from spotweld._fuse.primitives import norm
from spotweld._fuse.primitives.operands import check_residual
from spotweld.nn._arguments import activation_named, require_flags, require_group, require_image, require_positive
from spotweld.nn._layer import Layer


class ConversionGuard:
    """A norm's `qconfig`. `convert_sync_batchnorm` asks for that before a swap, which is the one chance to stop it.

    Whoever else asks finds no such attribute.
    """

    def __get__(self, layer: Any, kind: type | None = None) -> NoReturn:
        converting = layer is not None and sys._getframe(1).f_code.co_name == "convert_sync_batchnorm"
        if converting and (loss := layer._lost_in_conversion()):
            raise Error(f"{type(layer).__name__}: converting this layer would drop {loss}")
        raise AttributeError("qconfig")


class BatchNorm2d(Layer, nn.BatchNorm2d):
    """`activation(batch_norm(x) + residual)`, with the arguments and the state of `torch.nn.BatchNorm2d`.

    `activation` is None, "none", "relu", "sigmoid", "gelu" or "gelu_tanh". With a `process_group`, training takes its
    statistics from all of the group's ranks.
    """

    qconfig = ConversionGuard()

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str | None = None,
        process_group: ProcessGroup | None = None,
    ) -> None:
        require_positive("BatchNorm2d", num_features=num_features)
        require_flags("BatchNorm2d", affine=affine, track_running_stats=track_running_stats)
        if isinstance(eps, str) or not eps > 0:
            raise ValueError(f"BatchNorm2d: eps must be a positive number, got {eps!r}")
        if activation is not None:
            activation_named("BatchNorm2d", activation)
        require_group("BatchNorm2d", process_group)
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)
        self.activation = activation
        self.process_group = process_group

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        require_image("BatchNorm2d", x)
        activate = activation_named("BatchNorm2d", self.activation or "none").function
        if residual is not None:
            residual = check_residual(residual, x, "BatchNorm2d")
        y = norm.batch_norm(self, x, self.process_group)
        return activate(y if residual is None else y + residual)

    def _lost_in_conversion(self) -> str | None:
        return None if self.activation in (None, "none") else "its activation; set its process_group instead"

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, activation={self.activation!r}"  # type: ignore[no-untyped-call]


class FrozenBatchNorm2d(Layer):
    """A norm that never trains. It has torchvision's keys, and loads a `BatchNorm2d`'s state too."""

    weight: Tensor
    bias: Tensor
    running_mean: Tensor
    running_var: Tensor

    def __init__(self, num_features: int, eps: float = 1e-5, **factory: Any) -> None:
        super().__init__()
        self.eps = eps
        for name, value in {"weight": 1.0, "bias": 0.0, "running_mean": 0.0, "running_var": 1.0}.items():
            self.register_buffer(name, torch.full((num_features,), value, **factory))

    def forward(self, x: Tensor) -> Tensor:
        require_image("FrozenBatchNorm2d", x)
        return norm.normalize(x, self.weight, self.bias, self.running_mean, self.running_var, None, False, 0, self.eps)

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, eps={self.eps}"

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        state_dict.pop(f"{prefix}num_batches_tracked", None)
        super()._load_from_state_dict(state_dict, prefix, *args)
