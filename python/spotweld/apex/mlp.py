"""Stands for `apex.mlp`."""

from __future__ import annotations

import math
from collections.abc import Iterable
from itertools import pairwise, zip_longest

import torch
from torch import Tensor, nn
from torch.nn import functional

from spotweld.nn._arguments import ACTIVATIONS, widths
from spotweld.nn._layer import Layer, call_fused

__all__ = ["MLP", "MlpFunction", "mlp_function"]

_CODES = ("none", "relu", "sigmoid")


def _mlp(bias: int, activation: int, x: Tensor, *parameters: Tensor) -> Tensor:
    if activation not in range(len(_CODES)):
        raise TypeError(f"mlp: activation must be 0 (none), 1 (relu) or 2 (sigmoid), got {activation!r}")
    layers, extra = divmod(len(parameters), 2 if bias else 1)
    if extra or not layers:
        wanted = "weights, then as many biases" if bias else "weights"
        raise TypeError(f"mlp: expected the input and then the {wanted}, got {len(parameters) + 1} tensors")
    for weight, shift in zip_longest(parameters[:layers], parameters[layers:]):
        x = ACTIVATIONS[_CODES[activation]].function(functional.linear(x, weight, shift))
    return x


def mlp_function(bias: int, activation: int, *args: Tensor) -> Tensor:
    """`args` are the input, all weights, then all biases. `activation` is 0 for none, 1 for ReLU or 2 for sigmoid."""
    return call_fused(_mlp, bias, activation, *args)


class MlpFunction:
    apply = staticmethod(mlp_function)


class MLP(Layer):
    """Linear layers from each of `mlp_sizes` to the next. The activation follows every one, the last included."""

    def __init__(self, mlp_sizes: Iterable[int], bias: bool = True, activation: str = "relu") -> None:
        super().__init__()
        if activation not in _CODES:
            raise TypeError(f"MLP: activation must be 'none', 'relu' or 'sigmoid', got {activation!r}")
        self.mlp_sizes = widths("MLP", "mlp_sizes", mlp_sizes)
        self.num_layers = len(self.mlp_sizes) - 1
        self.bias = int(bool(bias))
        self.activation = _CODES.index(activation)
        for i, (inputs, outputs) in enumerate(pairwise(self.mlp_sizes)):
            self.register_parameter(f"weight_{i}", nn.Parameter(torch.empty(outputs, inputs)))
            if bias:
                self.register_parameter(f"bias_{i}", nn.Parameter(torch.empty(outputs)))
        self.reset_parameters()

    @property
    def weights(self) -> list[Tensor]:
        return [getattr(self, f"weight_{i}") for i in range(self.num_layers)]

    @property
    def biases(self) -> list[Tensor]:
        return [getattr(self, f"bias_{i}") for i in range(self.num_layers if self.bias else 0)]

    def reset_parameters(self) -> None:
        for weight in self.weights:
            nn.init.normal_(weight, std=math.sqrt(2 / sum(weight.shape)))
        for bias in self.biases:
            nn.init.normal_(bias, std=math.sqrt(1 / len(bias)))

    def forward(self, input: Tensor) -> Tensor:
        return _mlp(self.bias, self.activation, input, *self.weights, *self.biases)

    def extra_repr(self) -> str:
        return f"MLP sizes: {self.mlp_sizes}, Bias={self.bias}, activation={self.activation}"
