"""Layers that declare their own parameters, named after the layer."""

import math
from collections.abc import Callable

import torch

from support.case import MATRIX, Value
from support.oracle import Window


def conv(
    name: str, x: Value, filters: int, window: Window = MATRIX, dtype: torch.dtype | None = None, groups: int = 1
) -> Value:
    w = _weights(x, (filters, *window.size, x.shape[-1] // groups))
    # A filter of zeros gives a constant channel, whose roundings would add up instead of cancelling.
    w[(slice(None), *(size // 2 for size in window.size), 0)] += (w == 0).flatten(1).all(1)
    return x.conv(x.case.input(name, w, dtype), window, groups)


def depthwise(name: str, x: Value, window: Window, multiplier: int = 1) -> Value:
    w = x.case.randint((multiplier * x.shape[-1], *window.size, 1), 1)
    w[(slice(None), *(size // 2 for size in window.size), 0)] += (w == 0).flatten(1).all(1)  # As in `conv`.
    return x.conv(x.case.input(name, w), window, x.shape[-1])


def transposed_conv(name: str, x: Value, filters: int, window: Window) -> Value:
    """With the most output padding."""
    axes = zip(x.shape[1:-1], window.size, window.stride, window.dilation, window.before, window.after, strict=True)
    sides = [n * stride + (size - 1) * dilation - before - after for n, size, stride, dilation, before, after in axes]
    w = x.case.input(name, _weights(x, (x.shape[-1], *window.size, filters)))
    return x.dgrad(w, window, [x.shape[0], *sides, filters])


def _weights(x: Value, shape: tuple[int, ...]) -> torch.Tensor:
    """They are -1, 0 and 1, and so sparse that a sum of small integers stays below 256: exact in 16 bits."""
    density = min(1, 256 / (max(shape[0], shape[-1]) * math.prod(shape[1:-1])))
    kept = torch.special.ndtr(x.case.randn(shape)) < density
    return x.case.randint(shape, 1) * kept


def channel_vector(name: str, x: Value) -> Value:
    """Small integers, in the type that PyTorch's autocast leaves a norm's parameters in."""
    return x.case.integers(name, x.shape[-1:], x.case.real)


def add_relu(name: str, x: Value, layout: str = "dense") -> Value:
    """Adds a residual that keeps the sum away from 0, where a rounding could flip the mask and loosen every bound."""
    residual = x.case.randint(x.shape)
    near = (x.node.ball.value + residual).abs() < 0.25
    return (x + x.case.input(name, residual + near, layout=layout)).relu()


def norm(name: str, x: Value, running: bool = False) -> Value:
    """A training norm. Its statistics are outputs, or else they update running ones."""
    case, shape = x.case, x.shape[-1:]
    noise = case.randn(shape)
    gain = case.input(f"{name}.gain", noise + noise.sign() / 2, case.real)
    y, mean, variance = x.batch_norm(gain, case.normal(f"{name}.bias", shape, case.real))
    for key, statistic in {f"{name}.mean": mean, f"{name}.variance": variance}.items():
        if running:
            old = case.buffer(key, case.randn(shape))
            case.update(old, old * 0.9 + statistic * 0.1)
        else:
            case.output(**{key: statistic})
    return y


def group_norm(name: str, x: Value, groups: int | None) -> Value:
    """Without groups it is a layer norm."""
    case, noise = x.case, x.case.randn(x.shape[-1:])
    gain = case.input(f"{name}.gain", noise + noise.sign() / 2, case.real)
    bias = case.normal(f"{name}.bias", x.shape[-1:], case.real)
    return x.group_norm(groups, gain, bias) if groups else x.layer_norm(gain, bias)


def frozen_norm(name: str, x: Value) -> Value:
    """Its scales are powers of two and its shifts integers, so that folding it into weights rounds nothing."""
    case, shape = x.case, x.shape[-1:]
    gain, bias, mean = (case.buffer(f"{name}.{key}", case.randint(shape, 1) * 2) for key in ("gain", "bias", "mean"))
    variance = case.buffer(f"{name}.variance", case.randint(shape, 1).abs() * 12 + 3)
    return x.frozen_norm(gain, bias, mean, variance, eps=1)


def split_stage(name: str, x: Value, width: int, layer: Callable[[str, Value], Value]) -> Value:
    """As in YOLO: two halves of a 1x1, and residual 3x3s on the second, all go into another 1x1."""
    both = layer(f"{name}.norm", conv(f"{name}.w", x, 2 * width))
    pieces = [both.slice(3, 0, width), both.slice(3, width, 2 * width)]
    pieces.append(pieces[-1] + layer(f"{name}.norm1", conv(f"{name}.w1", pieces[-1], width, Window.square(3))))
    return conv(f"{name}.w2", Value.concat(*pieces), 2 * width)


def dense_block(name: str, x: Value, width: int, layers: int) -> Value:
    pieces = [conv(f"{name}.w", x, width)]
    for i in range(layers):
        pieces.append(conv(f"{name}.w{i}", norm(f"{name}.norm{i}", Value.concat(*pieces)), width, Window.square(3)))
    return Value.concat(*pieces)


def bottleneck(name: str, x: Value, width: int, filters: int, stride: int = 1, frozen: bool = False) -> Value:
    def layer(key: str, x: Value, filters: int, window: Window = MATRIX) -> Value:
        return (frozen_norm if frozen else norm)(f"{name}.norm{key}", conv(f"{name}.w{key}", x, filters, window))

    y = layer("3", layer("2", layer("1", x, width).relu(), width, Window.square(3, stride)).relu(), filters)
    return (y + (x if x.shape == y.shape else layer("4", x, filters, Window.square(1, stride)))).relu()
