"""Casts, copies and constants. A cast counts as a view, since it gives its operand if there is nothing to change."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from spotweld._fuse.lowering.builder import FLOATS, Builder, Value
from spotweld._fuse.lowering.ops.common import MASKS, VIEWS, Lowering, lowers, require, require_float
from spotweld._fuse.program import REJECTED, UNKNOWN_OPTION, Refusal

CASTS = {
    Tensor.half: torch.float16,
    Tensor.bfloat16: torch.bfloat16,
    Tensor.float: torch.float32,
    Tensor.double: torch.float64,
}


def _on_meta(b: Builder, target: Any) -> Any:
    """What `to` takes in place of a tensor or a device, to run without memory."""
    if isinstance(target, Value):
        b.read(target)  # So that another type gets another plan.
        return torch.empty(0, dtype=target.dtype, device="meta")
    if target is None or isinstance(target, torch.dtype):
        return target
    device = torch.device(target)
    if device == torch.device("cuda") and torch.cuda.device_count() == 1:  # Among several, it may change.
        device = torch.device("cuda", 0)
    require(device == b.device, "it may move a tensor to another device")
    return "meta"


@lowers(Tensor.to, kind=VIEWS)
def to(b: Builder, input: Value, *args: Any, **kwargs: Any) -> Value:
    require(input.dtype in (*FLOATS, *MASKS, torch.uint8), "an operand is neither floating-point nor of one byte")
    source = torch.empty_strided(input.shape, input.strides, dtype=input.dtype, device="meta")
    try:
        kwargs |= {key: _on_meta(b, kwargs[key]) for key in kwargs.keys() & {"device", "tensor"}}
        y = source.to(*[_on_meta(b, target) for target in args[:1]], *args[1:], **kwargs)
    except RuntimeError:
        raise Refusal(REJECTED) from None
    require(y.dtype in FLOATS, "it does not give a floating-point tensor")
    base = input if y is source else None
    return Value(input.shape, y.stride(), y.dtype, input.leaves, None, b.cast(input, y.dtype), base)


def _cast(dtype: torch.dtype) -> Lowering:
    def lowering(b: Builder, input: Value, *, memory_format: torch.memory_format = torch.preserve_format) -> Value:
        return to(b, input, dtype, memory_format=memory_format)

    return lowering


for _method, _dtype in CASTS.items():
    lowers(_method, kind=VIEWS)(_cast(_dtype))


@lowers(Tensor.type, kind=VIEWS)
def type_(b: Builder, input: Value, dtype: torch.dtype, non_blocking: bool = False) -> Value:
    return to(b, input, dtype)


@lowers(Tensor.type_as, kind=VIEWS)
def type_as(b: Builder, input: Value, other: Value) -> Value:
    require_float(other)
    return to(b, input, other)


def _filled(number: float) -> Lowering:
    def lowering(b: Builder, input: Value, **options: Any) -> Value:
        require_float(input)
        require(options.keys() <= {"dtype", "device", "memory_format"}, UNKNOWN_OPTION)
        like = to(b, input, copy=True, **options)
        y = b.add("expand", b.add("constant", value=number, dtype=like.dtype), shape=like.shape)
        return Value(like.shape, like.strides, like.dtype, 0, None, y)

    return lowering


lowers(torch.zeros_like)(_filled(0.0))
lowers(torch.ones_like)(_filled(1.0))


@lowers(torch.clone, Tensor.clone)
def clone(b: Builder, input: Value, *, memory_format: torch.memory_format = torch.preserve_format) -> Value:
    require_float(input)
    return to(b, input, copy=True, memory_format=memory_format)
