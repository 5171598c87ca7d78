"""Convolutions and linear layers."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.nn import functional

from spotweld import _core
from spotweld._fuse.lowering import layout
from spotweld._fuse.lowering.builder import FLOATS, Builder, Value, type_name
from spotweld._fuse.lowering.layout import Order
from spotweld._fuse.lowering.ops.common import HEAVY, LOWERINGS, Pair, lowers, pair, require, require_float
from spotweld._fuse.lowering.ops.formats import image_format
from spotweld._fuse.program import Refusal


@functools.cache
def tensor_core_types(device: torch.device) -> list[str]:
    """Refuses a GPU that is too old for any kernel."""
    major, minor = (0, 0) if torch.version.hip else torch.cuda.get_device_capability(device)
    try:
        return _core.tensor_core_types(f"sm_{10 * major + minor}")
    except _core.Error as error:
        raise Refusal(str(error).removeprefix("device: ")) from None


def _contract(b: Builder, op: str, x: Value, w: Value, bias: Value | None, memory: Order, **window: Pair) -> Value:
    operands = [operand for operand in (x, w, bias) if operand is not None]
    dtypes = set(map(b.narrowed, operands))
    require(len(dtypes) == 1 and all(operand.dtype in FLOATS for operand in operands), "its operands' types differ")
    dtype = dtypes.pop()
    if b.device.type == "cuda":
        fast = tensor_core_types(b.device)
        require(bool(fast), "there is no fast kernel for it on this GPU")
        require(type_name(dtype) in fast, f"there is no fast GPU kernel for it in {type_name(dtype)}")

    y = b.add(op, b.cast(x, dtype), b.cast(w, dtype), **window)
    if bias is not None:
        require(bias.shape == (w.shape[1 if op == "dgrad" else 0],), "its bias is not a vector of the output's width")
        y = b.add("add", y, b.add("reshape", bias, shape=(-1, *[1] * (w.rank - 2))), dtype=dtype)
    result = b.result(y, memory, *operands)
    # Under autocast it is the cast that PyTorch saves.
    return b.save(result, *[value for value, other in ((x, w), (w, x)) if value.dtype == dtype and other.leaves])


@lowers(torch.conv2d, kind=HEAVY)
def conv2d(
    b: Builder,
    input: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Pair = 1,
    padding: Pair | str = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> Value:
    require(groups == 1, "it is grouped")
    require_float(input, 4)
    require_float(weight, 4)
    stride, dilation = pair(stride), pair(dilation)
    if padding == "same":
        require(stride == (1, 1))
        total = [step * (taps - 1) for step, taps in zip(dilation, weight.shape[2:], strict=True)]
        sides = [side for n in total for side in (n // 2, n - n // 2)]
        if any(n % 2 for n in total):  # PyTorch pads a copy, and saves that.
            input = replace(input, register=None, tensor=b.read(input), base=None)
    else:
        sides = list(pair(0 if padding == "valid" else padding))  # type: ignore[arg-type]
    memory = image_format(input, weight)
    return _contract(b, "conv", input, weight, bias, memory, stride=stride, padding=sides, dilation=dilation, groups=1)


@lowers(torch.conv_transpose2d, kind=HEAVY)
def conv_transpose2d(
    b: Builder,
    input: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Pair = 1,
    padding: Pair = 0,
    output_padding: Pair = 0,
    groups: int = 1,
    dilation: Pair = 1,
) -> Value:
    require(groups == 1, "it is grouped")
    require_float(input, 4)
    require_float(weight, 4)
    stride, padding, extra, dilation = map(pair, (stride, padding, output_padding, dilation))
    require(min(*padding, *extra) >= 0 and min(*stride, *dilation) > 0 and input.shape[1] == weight.shape[0])
    require(all(extra[i] < max(stride[i], dilation[i]) for i in (0, 1)))
    spans = [(input.shape[2 + i] - 1) * stride[i] + (weight.shape[2 + i] - 1) * dilation[i] + 1 for i in (0, 1)]
    shape = (input.shape[0], weight.shape[1], *[spans[i] - 2 * padding[i] + extra[i] for i in (0, 1)])
    require(min(shape) > 0)
    memory = image_format(input, weight)
    if any(more := [extra[i] // stride[i] for i in (0, 1)]):  # The convolution of the result has that many more pixels.
        padded = b.add("pad", input, before=(0, 0, 0, 0), after=(0, 0, *more))
        input = replace(input, register=None, tensor=padded, base=input)
    window = {"stride": stride, "padding": padding, "dilation": dilation}
    return _contract(b, "dgrad", input, weight, bias, memory, shape=shape, groups=1, **window)


@lowers(functional.linear, kind=HEAVY)
def linear(b: Builder, input: Value, weight: Value, bias: Value | None = None) -> Value:
    require_float(input)
    require_float(weight, 2)
    return _contract(b, "linear", input, weight, bias, layout.row_major(input.rank))


def is_contraction(function: Callable[..., Any]) -> bool:
    return LOWERINGS[function] in (conv2d, conv_transpose2d, linear)
