"""Stands for `apex.contrib.conv_bias_relu`. The padding comes before the stride, and results are channels-last."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from spotweld.nn._layer import call_fused

__all__ = ["ConvBias", "ConvBiasMaskReLU", "ConvBiasReLU", "ConvFrozenScaleBiasReLU"]


def _conv(x: Tensor, weight: Tensor, bias: Tensor, padding: int, stride: int) -> Tensor:
    return _channels_last(torch.conv2d(x, weight, bias.reshape(-1), stride, padding))


def _conv_relu(x: Tensor, weight: Tensor, bias: Tensor, padding: int, stride: int) -> Tensor:
    return _conv(x, weight, bias, padding, stride).relu()


def _conv_mask_relu(x: Tensor, weight: Tensor, bias: Tensor, mask: Tensor, padding: int, stride: int) -> Tensor:
    y = _conv(x, weight, bias, padding, stride)
    return (y * mask).type_as(y).relu()


def _conv_scale_relu(x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor, padding: int, stride: int) -> Tensor:
    scale, bias = scale.detach(), bias.detach()
    y = torch.conv2d(x, weight, None, stride, padding)
    return _channels_last((y * scale.reshape(-1, 1, 1) + bias.reshape(-1, 1, 1)).type_as(y).relu())


def _channels_last(y: Tensor) -> Tensor:
    return y.contiguous(memory_format=torch.channels_last)


def _call(name: str, formula: Callable[..., Tensor], padding: int, stride: int, **tensors: Tensor) -> Tensor:
    for key, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name}: {key} must be a tensor, got {type(tensor).__name__}")
    if type(padding) is not int or type(stride) is not int:
        raise TypeError(f"{name}: padding and stride must each be one integer, got {padding!r} and {stride!r}")
    if padding < 0 or stride < 1:
        raise ValueError(f"{name}: expected a padding of 0 or more, then a positive stride, got {padding} and {stride}")
    return call_fused(formula, *tensors.values(), padding, stride)


def ConvBias(x: Tensor, weight: Tensor, bias: Tensor, padding: int, stride: int, /) -> Tensor:
    """`conv + bias`. The bias has the shape (1, K, 1, 1)."""
    return _call("ConvBias", _conv, padding, stride, x=x, weight=weight, bias=bias)


def ConvBiasReLU(x: Tensor, weight: Tensor, bias: Tensor, padding: int, stride: int, /) -> Tensor:
    """`relu(conv + bias)`."""
    return _call("ConvBiasReLU", _conv_relu, padding, stride, x=x, weight=weight, bias=bias)


def ConvBiasMaskReLU(x: Tensor, weight: Tensor, bias: Tensor, mask: Tensor, padding: int, stride: int, /) -> Tensor:
    """`relu((conv + bias) * mask)`."""
    return _call("ConvBiasMaskReLU", _conv_mask_relu, padding, stride, x=x, weight=weight, bias=bias, mask=mask)


def ConvFrozenScaleBiasReLU(
    x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor, padding: int, stride: int, /
) -> Tensor:
    """`relu(conv * scale + bias)`. The scale and the bias get no gradient."""
    name = "ConvFrozenScaleBiasReLU"
    return _call(name, _conv_scale_relu, padding, stride, x=x, weight=weight, scale=scale, bias=bias)
