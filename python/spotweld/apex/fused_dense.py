"""Stands for `apex.fused_dense`."""

from __future__ import annotations

from torch import Tensor, nn
from torch.nn import functional

from spotweld.nn._arguments import require_positive
from spotweld.nn._layer import Layer, call_fused

__all__ = [
    "DenseNoBiasFunc",
    "FusedDense",
    "FusedDenseFunc",
    "FusedDenseGeluDense",
    "FusedDenseGeluDenseFunc",
    "dense_no_bias_function",
    "fused_dense_function",
    "fused_dense_gelu_dense_function",
]


def _dense_gelu_dense(
    x: Tensor, weight1: Tensor, bias1: Tensor | None, weight2: Tensor, bias2: Tensor | None
) -> Tensor:
    return functional.linear(functional.gelu(functional.linear(x, weight1, bias1), approximate="tanh"), weight2, bias2)


def fused_dense_function(input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return call_fused(functional.linear, input, weight, bias)


def dense_no_bias_function(input: Tensor, weight: Tensor) -> Tensor:
    return call_fused(functional.linear, input, weight)


def fused_dense_gelu_dense_function(
    input: Tensor, weight1: Tensor, bias1: Tensor, weight2: Tensor, bias2: Tensor
) -> Tensor:
    return call_fused(_dense_gelu_dense, input, weight1, bias1, weight2, bias2)


class FusedDenseFunc:
    apply = staticmethod(fused_dense_function)


class DenseNoBiasFunc:
    apply = staticmethod(dense_no_bias_function)


class FusedDenseGeluDenseFunc:
    apply = staticmethod(fused_dense_gelu_dense_function)


def _parameters(inputs: int, outputs: int, bias: bool = True) -> tuple[nn.Parameter, nn.Parameter | None]:
    """`nn.Linear`'s, since Apex leaves its own uninitialised."""
    linear = nn.Linear(inputs, outputs, bias)
    return linear.weight, linear.bias  # type: ignore[return-value]


class FusedDense(Layer):
    """A linear layer."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__()
        require_positive("FusedDense", in_features=in_features, out_features=out_features)
        self.in_features, self.out_features = in_features, out_features
        self.weight, self.bias = _parameters(in_features, out_features, bias)

    def forward(self, input: Tensor) -> Tensor:
        return functional.linear(input, self.weight, self.bias)


class FusedDenseGeluDense(Layer):
    """Two linear layers, with the tanh form of GELU between them."""

    def __init__(self, in_features: int, intermediate_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__()
        name, width = "FusedDenseGeluDense", intermediate_features
        require_positive(name, in_features=in_features, intermediate_features=width, out_features=out_features)
        if not bias:
            raise AssertionError(f"{name}: bias must be True")
        self.in_features, self.intermediate_features, self.out_features = in_features, width, out_features
        self.weight1, self.bias1 = _parameters(in_features, width)
        self.weight2, self.bias2 = _parameters(width, out_features)

    def forward(self, input: Tensor) -> Tensor:
        return _dense_gelu_dense(input, self.weight1, self.bias1, self.weight2, self.bias2)
