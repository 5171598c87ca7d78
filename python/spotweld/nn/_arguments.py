"""The arguments that several layers take."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.nn import functional


class Activation(NamedTuple):
    function: Callable[[Tensor], Tensor]
    module: Callable[[], nn.Module] | None


ACTIVATIONS = {
    "none": Activation(lambda x: x, None),
    "relu": Activation(torch.relu, nn.ReLU),
    "sigmoid": Activation(torch.sigmoid, nn.Sigmoid),
    "gelu": Activation(functional.gelu, nn.GELU),
    "gelu_tanh": Activation(functools.partial(functional.gelu, approximate="tanh"), functools.partial(nn.GELU, "tanh")),
}


def activation_named(layer: str, name: object) -> Activation:
    if type(name) is not str or name not in ACTIVATIONS:
        raise ValueError(f"{layer}: activation must be one of {', '.join(map(repr, ACTIVATIONS))}, got {name!r}")
    return ACTIVATIONS[name]


def require_positive(layer: str, **arguments: Any) -> None:
    for name, value in arguments.items():
        if not isinstance(value, numbers.Integral) or isinstance(value, bool):
            raise TypeError(f"{layer}: {name} must be an integer, got {value!r}")
        if int(value) < 1:
            raise ValueError(f"{layer}: {name} must be positive, got {value}")


def require_flags(layer: str, **arguments: object) -> None:
    for name, value in arguments.items():
        if value not in (False, True):
            raise TypeError(f"{layer}: {name} must be True or False, got {value!r}")


def require_group(layer: str, group: object) -> None:
    """`new_group` gives a rank outside the group a number in its place."""
    if not (group is None or isinstance(group, ProcessGroup)):
        raise TypeError(f"{layer}: process_group must be a group that holds this rank, got {group!r}")


def require_image(layer: str, x: object, axes: str = "N, C, H, W") -> None:
    if isinstance(x, torch.fx.Proxy):  # It has no rank yet.
        return
    if not isinstance(x, Tensor):
        raise TypeError(f"{layer}: expected a tensor, got {type(x).__name__}")
    if x.dim() != 4:
        raise ValueError(f"{layer}: expected a 4D input of shape ({axes}), got shape {tuple(x.shape)}")


def widths(layer: str, name: str, sizes: Iterable[int]) -> list[int]:
    """The widths of a perceptron's input and of each layer's output."""
    if not isinstance(sizes, Iterable):
        raise TypeError(f"{layer}: {name} must be a sequence of integers, got {sizes!r}")
    sizes = list(sizes)
    if len(sizes) < 2:
        raise ValueError(f"{layer}: {name} must have the input's width and at least one more, got {sizes}")
    require_positive(layer, **{f"{name}[{i}]": size for i, size in enumerate(sizes)})
    return list(map(int, sizes))
