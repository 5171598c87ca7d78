"""Finds the ops that PyTorch would run faster than a plan does.

The engine estimates the plan's time, and this file PyTorch's. Both are fitted to an H100's times in
benchmarks/layers.py. These are on the fast side: about one layer in eight takes PyTorch less.
"""

from __future__ import annotations

import inspect
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from torch.nn import functional

from spotweld._fuse import calls
from spotweld._fuse.lowering import ops
from spotweld._fuse.lowering.builder import Builder, Value
from spotweld._fuse.lowering.layout import is_channels_last
from spotweld._fuse.lowering.ops import attention, group_norms
from spotweld._fuse.lowering.ops.common import HEAVY, LOWERINGS
from spotweld._fuse.lowering.ops.contractions import TRANSPOSED
from spotweld._fuse.program import Op, arguments

SLOWER = "PyTorch is about as fast or faster at this size"

_BYTES_PER_US = 2.8e6
_FLOPS_PER_US = 7e8
_DEPTHWISE_PRODUCTS_PER_US = 8e6
_RESIZED_PER_US = 4e5  # Elements, of which each takes a thread that divides to find its pixel. Not fitted.
_LAUNCH_US = 1.1
_NOTICEABLE_US = 4
_CUT_US = 100  # What a cut may cost, with the host's time for two more calls.
_SMALL_US = 100
_CLEAR_GAIN = 0.75
_WIDE_ATTENTION_FLOPS_PER_US = 1.2e8


def first_slow_op(stretch: Sequence[Op], builder: Builder, estimate: Sequence[tuple[str, float]]) -> int | None:
    """The position of an op to leave to PyTorch. `estimate` has the label and the time of each of the plan's steps."""
    total = sum(time for _, time in estimate)
    if not total:
        return None
    theirs = [_in_pytorch(op, builder) for op in stretch]
    layers = [position for position, op in enumerate(stretch) if ops.is_contraction(op.function)]
    ours: Counter[str] = Counter()
    for label, time in estimate:
        ours[label] += time  # type: ignore[assignment]
    sharing = Counter(stretch[position].label for position in layers)
    times = {position: ours[stretch[position].label] / sharing[stretch[position].label] for position in layers}

    if total > _margin(stretch, layers, builder, sum(theirs)) * sum(theirs) + _NOTICEABLE_US:
        alone = None if builder.collectives else 0  # A norm over ranks has no kernel of PyTorch's to fall back on.
        return max(layers, key=lambda position: times[position] - theirs[position], default=alone)
    # The others' gain may hide a layer that is far slower than PyTorch is with the ops on both sides of it.
    neighbours = zip([-1, *layers], layers, [*layers[1:], len(stretch)], strict=False)
    return next(
        (i for before, i, after in neighbours if times[i] > 3 * sum(theirs[before + 1 : after]) + _CUT_US), None
    )


def is_clear_gain(op: Op, builder: Builder, estimate: Sequence[tuple[str, float]]) -> bool:
    """Of a plan for this op alone. The CPU engine has no estimates, and takes every op."""
    total = sum(time for _, time in estimate)
    return not total or total < _CLEAR_GAIN * _in_pytorch(op, builder)


def _given(op: Op, builder: Builder) -> dict[str, Any]:
    """An op's arguments, by their names in its lowering."""
    args, kwargs = arguments(op, builder.value)
    call = inspect.signature(LOWERINGS[op.function]).bind(builder, *args, **kwargs)
    call.apply_defaults()
    return call.arguments


def _margin(stretch: Sequence[Op], layers: list[int], builder: Builder, theirs: float) -> float:
    """How far a plan may exceed PyTorch's estimate."""
    if len(layers) > 1:
        return 1.5  # Errors cancel, so the median estimate will do.
    if layers and len(ops.work(stretch)) == 1:
        layer = stretch[layers[0]]
        y, (x, w, *bias) = builder.values[layer.writes], [builder.values[register] for register in layer.reads]
        if x.dtype == w.dtype == y.dtype and (w.rank < 3 or not (bias or y.leaves)):
            return 0.95 if y.leaves else _CLEAR_GAIN  # PyTorch needs no more kernels, so only a win counts.
    return 0.95 if theirs < _SMALL_US else 1.1  # Small layers are the least predictable.


def _in_pytorch(op: Op, builder: Builder) -> float:
    """In microseconds, with its backward pass."""
    lowering, result = LOWERINGS[op.function], builder.values[op.writes]
    operands = [builder.values[register] for register in op.reads]
    if not ops.work([op]):
        return 0
    if ops.is_contraction(op.function):
        return _contraction(op.function in TRANSPOSED, result, *operands)
    trains = bool(result.leaves)
    if op.function is functional.interpolate:
        gathering = max(math.prod(result.shape) / _RESIZED_PER_US, _pass(result) + _pass(operands[0]))
        return (1 + trains) * (_LAUNCH_US + gathering)
    if lowering is attention.attention:
        flops = 4 * math.prod(result.shape) * _given(op, builder)["key"].shape[-2]
        return float((3.5 if trains else 1) * (_LAUNCH_US + flops / _WIDE_ATTENTION_FLOPS_PER_US))
    if lowering in attention.PRODUCTS:
        given = _given(op, builder)
        flops = result.dtype.itemsize * math.prod(result.shape) * given.get("batch1", given["input"]).shape[-1]
        floor: float = max(flops / _FLOPS_PER_US, _pass(result) + sum(map(_pass, operands)))
        return (1 + sum(bool(x.leaves) for x in operands)) * (3.2 + 0.9 * floor)
    if lowering in (group_norms.layer_norm, group_norms.rms_norm):
        return 3 * _LAUNCH_US + 7 * _pass(result) if trains else _LAUNCH_US + 2 * _pass(result)
    is_norm = lowering in HEAVY
    if is_norm and op.function is not calls.frozen_norm_layer:
        return 11.7 + 12 * _pass(result) if trains else 2 * _LAUNCH_US + 2.5 * _pass(result)
    launches, passes = (7, 2) if is_norm else (1, 0.9)
    moved = _pass(result) + sum(map(_pass, operands))
    return (launches + trains) * _LAUNCH_US + passes * moved * (2.5 if trains else 1)


def _contraction(is_transposed: bool, y: Value, x: Value, w: Value, bias: Value | None = None) -> float:
    """A transposed convolution runs the kernels of the one from y to x, beginning with the data gradient."""
    source, result = (y, x) if is_transposed else (x, y)
    outputs, inputs, taps = w.shape[0], w.shape[1 % w.rank], math.prod(w.shape[2:])
    rows = math.prod(result.shape) // outputs
    products = 1 + bool(x.leaves) + bool(w.leaves)
    groups = source.shape[1] // inputs if w.rank > 2 else 1
    stride = math.prod(source.shape) / (groups * inputs) / rows  # Of all axes together, roughly.

    def multiplying(input_multiple: int, output_multiple: int) -> float:
        padded = (inputs + -inputs % input_multiple) * (outputs + -outputs % output_multiple)
        return y.dtype.itemsize * rows * taps * padded / _FLOPS_PER_US  # TF32 runs at half the rate.

    moving = (
        y.dtype.itemsize
        * (
            math.prod(source.shape) * (1 if is_transposed else min(1, taps / stride))
            + rows * outputs
            + math.prod(w.shape)
        )
        / _BYTES_PER_US
    )
    floor = max(multiplying(8, 16), moving)
    casts = [value for value in (x, w, bias) if value and value.dtype != y.dtype]
    time = sum((1 + bool(value.leaves)) * (_LAUNCH_US + 1.2 * _pass(value)) for value in casts)
    if bias and bias.leaves:
        time += _LAUNCH_US + 3 * _pass(y)
    if w.rank < 3:
        return time + products * (3.2 + 0.9 * floor)

    if groups > 1 and 1 in (inputs, outputs // groups):
        floor = moving * y.dtype.itemsize / 2
        time += products * (5 + max(1.3 * floor, rows * math.prod(w.shape) / _DEPTHWISE_PRODUCTS_PER_US))
    else:
        time += products * (3.5 + floor + 1.65 * max(0, multiplying(32, 32) - floor))
        time += 0.1 * taps * math.ceil(inputs / 64)
        if groups > 1:  # cuDNN has fast kernels only for groups whose width is a power of two.
            time += products * (3 + (0.9 if inputs.bit_count() == 1 else 5) * floor)
    if bias:  # cuDNN leaves it to a kernel of its own.
        time += _LAUNCH_US + 2.7 * _pass(y)
    if taps * stride > 1 and inputs > 1 and not is_channels_last(y.shape, y.strides):  # It transposes each operand.
        time += products * (2.3 + 2.6 * moving)
    has_strided_dgrad = (is_transposed or x.leaves) and stride > 2
    return time + (10.3 + 2.2 * floor if has_strided_dgrad else 0)


def _pass(value: Value) -> float:
    """The time to read a tensor, or to write it."""
    return math.prod(value.shape) * value.dtype.itemsize / _BYTES_PER_US
