"""Convolutions and linear layers."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.nn import functional

from spotweld import _core
from spotweld._fuse import modes
from spotweld._fuse.lowering import layout, verdict
from spotweld._fuse.lowering.builder import FLOATS, Builder, Value, type_name
from spotweld._fuse.lowering.layout import Order
from spotweld._fuse.lowering.ops.common import HEAVY, Integers, each, lowers, lowers_by_axes, require, require_float
from spotweld._fuse.lowering.ops.formats import conv_format
from spotweld._fuse.program import Refusal

CONVOLUTIONS = (torch.conv1d, torch.conv2d, torch.conv3d)
TRANSPOSED = (torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d)
_DEPTHWISE_TYPES = ["float16", "bfloat16", "float32"]


@functools.cache
def tensor_core_types(device: torch.device) -> list[str]:
    """Refuses a GPU that is too old for any kernel."""
    major, minor = (0, 0) if torch.version.hip else torch.cuda.get_device_capability(device)
    try:
        return _core.tensor_core_types(f"sm_{10 * major + minor}")
    except _core.Error as error:
        raise Refusal(str(error).removeprefix("device: ")) from None


def precision(b: Builder, dtype: torch.dtype, is_convolution: bool = False) -> dict[str, bool]:
    """The option of a contraction's record that PyTorch's switches ask for."""
    rounds = b.device.type == "cuda" and dtype == torch.float32 and modes.allows_tf32(is_convolution)
    return {"tf32": True} if rounds else {}


def require_tensor_cores(b: Builder, dtype: torch.dtype, tf32: bool = False) -> None:
    if b.device.type != "cuda":
        return
    name = type_name(dtype)
    require(name in tensor_core_types(b.device) or tf32, f"there is no fast GPU kernel for it in {name}")
    require(modes.thread.is_exporting or verdict.decide(b.device, dtype).takes, verdict.DECLINED)


def _calibrated(b: Builder, w: Value, dtype: torch.dtype) -> Value:
    """The weight, marked for the planner if its layer is to run in 8 bits."""
    if (own := b.calibration) is None:
        return w
    objections = {
        own.objection: bool(own.objection),
        "gradients are enabled": torch.is_grad_enabled(),
        "this GPU has no fast kernel for it": b.device.type == "cuda" and own.dtype not in tensor_core_types(b.device),
        "its plan has another type": any(x.dtype != own.dtype and not x.objection for *_, x in b.layers),
    }
    objection = next((text for text, applies in objections.items() if applies), "")
    b.layers.append((b.label, dtype, own._replace(objection=objection)))
    return w if objection else replace(w, tensor=b.add("calibrated", w, dtype=own.dtype, limit=own.limit))


def _contract(b: Builder, op: str, x: Value, w: Value, bias: Value | None, memory: Order, **window: Any) -> Value:
    groups = window.get("groups", 1)
    is_depthwise = groups > 1 and 1 in (w.shape[0] // groups, w.shape[1])
    in_eights = w.shape[0] % 8 == 0 and groups * w.shape[1] % 8 == 0
    require(groups == 1 or is_depthwise or in_eights, "it is grouped, and its channels are not a multiple of 8")
    operands = [operand for operand in (x, w, bias) if operand is not None]
    dtypes = set(map(b.narrowed, operands))
    require(len(dtypes) == 1 and all(operand.dtype in FLOATS for operand in operands), "its operands' types differ")
    dtype = dtypes.pop()
    options = {} if is_depthwise else precision(b, dtype, op != "linear")
    if not is_depthwise:
        require_tensor_cores(b, dtype, **options)
    elif b.device.type == "cuda":
        require(type_name(dtype) in _DEPTHWISE_TYPES, f"there is no fast GPU kernel for it in {type_name(dtype)}")

    y = b.add(op, b.cast(x, dtype), b.cast(_calibrated(b, w, dtype), dtype), **window, **options)
    if bias is not None:
        outputs = w.shape[1] * groups if op == "dgrad" else w.shape[0]
        require(bias.shape == (outputs,), "its bias is not a vector of the output's width")
        y = b.add("add", y, b.add("reshape", bias, shape=(-1, *[1] * (w.rank - 2))), dtype=dtype)
    result = b.result(y, memory, *operands)
    # Under autocast it is the cast that PyTorch saves.
    return b.save(result, *[value for value, other in ((x, w), (w, x)) if value.dtype == dtype and other.leaves])


@lowers_by_axes(*CONVOLUTIONS, kind=HEAVY)
def conv(
    axes: int,
    b: Builder,
    input: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Integers = 1,
    padding: Integers | str = 0,
    dilation: Integers = 1,
    groups: int = 1,
) -> Value:
    require_float(input, 2 + axes)
    require_float(weight, 2 + axes)
    stride, dilation = each(stride, axes), each(dilation, axes)
    if padding == "same":
        require(set(stride) == {1})
        total = [step * (taps - 1) for step, taps in zip(dilation, weight.shape[2:], strict=True)]
        sides = [side for n in total for side in (n // 2, n - n // 2)]
        if any(n % 2 for n in total):  # PyTorch pads a copy, and saves that.
            input = replace(input, register=None, tensor=b.read(input), base=None)
    else:
        sides = list(each(0 if padding == "valid" else padding, axes))  # type: ignore[arg-type]
    memory = conv_format(
        b, input, weight, b.narrowed(input), False, groups, stride, sides[:: len(sides) // axes], dilation, [0] * axes
    )
    window = {"stride": stride, "padding": sides, "dilation": dilation, "groups": groups}
    return _contract(b, "conv", input, weight, bias, memory, **window)


@lowers_by_axes(*TRANSPOSED, kind=HEAVY)
def conv_transpose(
    axes: int,
    b: Builder,
    input: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Integers = 1,
    padding: Integers = 0,
    output_padding: Integers = 0,
    groups: int = 1,
    dilation: Integers = 1,
) -> Value:
    require_float(input, 2 + axes)
    require_float(weight, 2 + axes)
    stride, padding, extra, dilation = (each(option, axes) for option in (stride, padding, output_padding, dilation))
    require(min(*padding, *extra) >= 0 and min(*stride, *dilation) > 0 and input.shape[1] == weight.shape[0])
    require(all(extra[i] < max(stride[i], dilation[i]) for i in range(axes)))
    spans = [(input.shape[2 + i] - 1) * stride[i] + (weight.shape[2 + i] - 1) * dilation[i] + 1 for i in range(axes)]
    shape = (input.shape[0], weight.shape[1] * groups, *[spans[i] - 2 * padding[i] + extra[i] for i in range(axes)])
    require(min(shape) > 0)
    memory = conv_format(b, input, weight, b.narrowed(input), True, groups, stride, padding, dilation, extra)
    if any(more := [extra[i] // stride[i] for i in range(axes)]):  # The result's convolution has that many more pixels.
        padded = b.add("pad", input, before=[0] * input.rank, after=(0, 0, *more))
        input = replace(input, register=None, tensor=padded, base=input)
    window = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return _contract(b, "dgrad", input, weight, bias, memory, shape=shape, **window)


@lowers(functional.linear, kind=HEAVY)
def linear(b: Builder, input: Value, weight: Value, bias: Value | None = None) -> Value:
    require_float(input)
    require_float(weight, 2)
    return _contract(b, "linear", input, weight, bias, layout.row_major(input.rank))


def is_contraction(function: Callable[..., Any]) -> bool:
    return function in (*CONVOLUTIONS, *TRANSPOSED, functional.linear)
