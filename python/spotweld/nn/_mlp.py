"""The multilayer perceptron."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import torch
from torch import nn
from torch.types import Device

from spotweld import _torch
from spotweld.nn._arguments import activation_named, require_flags, widths
from spotweld.nn._layer import Layer


class MLP(Layer, nn.Sequential):
    """A `Sequential` of linear layers from each of `sizes` to the next, with an activation between every two.

    `activation` is "none", "relu", "sigmoid", "gelu" or "gelu_tanh". With `last_activation` it also ends the chain.
    """

    def __init__(
        self,
        sizes: Iterable[int],
        bias: bool = True,
        activation: str = "relu",
        last_activation: bool = False,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        sizes = widths("MLP", "sizes", sizes)
        require_flags("MLP", bias=bias, last_activation=last_activation)
        make_activation = activation_named("MLP", activation).module
        super().__init__()
        for number, (inputs, outputs) in enumerate(pairwise(sizes), 1):
            self.append(nn.Linear(inputs, outputs, bias, device, dtype))
            if make_activation and (last_activation or number < len(sizes) - 1):
                self.append(make_activation())

    def __getitem__(self, index: slice | int) -> Any:
        if isinstance(index, slice):  # `Sequential` would pass the slice's modules for `sizes`.
            return nn.Sequential(OrderedDict(list(_torch.children(self).items())[index]))
        return super().__getitem__(index)
