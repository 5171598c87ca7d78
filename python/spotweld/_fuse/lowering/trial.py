"""Runs a few layers as a plan and in PyTorch, and compares their results and their times."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from spotweld.graph import Graph

_ROUNDS = 5


class Layer(NamedTuple):
    batch: int
    side: int
    inputs: int
    outputs: int
    size: int
    stride: int


# Bound by the tensor cores, bound by memory, and with phases. Each is long enough to hide the time of its launches.
LAYERS = (Layer(128, 14, 256, 256, 3, 1), Layer(64, 28, 128, 512, 1, 1), Layer(64, 28, 128, 128, 3, 2))


class Outcome(NamedTuple):
    is_right: bool
    speedup: float


def run(device: torch.device, dtype: torch.dtype) -> Outcome:
    """Of each layer's forward pass with a bias and a ReLU, and of its two gradients."""
    given = _data(device, dtype)
    plan = _graph(given).compile(str(device))
    ours, theirs = plan(**given), _in_pytorch(given)
    is_right = all((ours[name] - want).abs().max() <= want.abs().max() / 64 for name, want in theirs.items())
    # Another process can only make a round slower.
    rounds = [(_time(lambda: plan(**given)), _time(lambda: _in_pytorch(given))) for _ in range(_ROUNDS)]
    our_time, their_time = map(min, zip(*rounds, strict=True))
    return Outcome(is_right, their_time / our_time)


def _data(device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
    """Small integers, whose sums are exact. The user's generator stays as it is."""
    generator = torch.Generator(device).manual_seed(0)

    def draw(*shape: int) -> Tensor:
        values = torch.randint(-1, 2, shape, generator=generator, device=device, dtype=torch.int8)
        return values.to(dtype).movedim(-1, 1)

    given = {}
    for i, (batch, side, inputs, outputs, size, stride) in enumerate(LAYERS):
        given[f"x{i}"] = draw(batch, side, side, inputs)
        given[f"w{i}"] = draw(outputs, size, size, inputs)
        given[f"bias{i}"] = draw(1, 1, 1, outputs)
        given[f"dy{i}"] = draw(batch, *[math.ceil(side / stride)] * 2, outputs)
    return given


def _graph(given: dict[str, Tensor]) -> Graph:
    g = Graph()
    inputs = {name: g.input(name, x.shape, x.dtype) for name, x in given.items()}
    for i, layer in enumerate(LAYERS):
        x, w, bias, dy = (inputs[f"{name}{i}"] for name in ("x", "w", "bias", "dy"))
        stride, padding = layer.stride, layer.size // 2
        g.output(f"y{i}", g.relu(g.conv(x, w, stride=stride, padding=padding, tf32=True) + bias), x.dtype)
        g.output(f"dx{i}", g.dgrad(dy, w, x.shape, stride=stride, padding=padding, tf32=True), x.dtype)
        g.output(f"dw{i}", g.wgrad(dy, x, w.shape, stride=stride, padding=padding, tf32=True), x.dtype)
    return g


def _in_pytorch(given: dict[str, Tensor]) -> dict[str, Tensor]:
    results = {}
    for i, layer in enumerate(LAYERS):
        x, w, bias, dy = (given[f"{name}{i}"] for name in ("x", "w", "bias", "dy"))
        window = [layer.stride] * 2, [layer.size // 2] * 2
        results[f"y{i}"] = functional.conv2d(x, w, bias.flatten(), *window).relu_()
        results[f"dx{i}"], results[f"dw{i}"], _ = torch.ops.aten.convolution_backward(
            dy, x, w, None, *window, [1, 1], False, [0, 0], 1, [True, True, False]
        )
    return results


def _time(call: Callable[[], object]) -> float:
    start, end = (torch.Event("cuda", enable_timing=True) for _ in range(2))
    call()  # The host gets ahead.
    start.record()
    call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end))
