"""PyTorch's ops in terms of the core's. Each has PyTorch's signature, and refuses whatever PyTorch would reject."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from spotweld import _core
from spotweld._fuse import calls, layout
from spotweld._fuse.builder import FLOATS, HALVES, Builder, Value, core_type
from spotweld._fuse.layout import Order
from spotweld._fuse.program import Refusal, is_constant

Pair = int | Sequence[int]
Lowering = Callable[..., Value]

LOWERINGS: dict[Callable[..., Any], Lowering] = {}

_IMAGE = layout.channels_last(4)


def _lowers(*functions: Callable[..., Any]) -> Callable[[Lowering], Lowering]:
    def register(lowering: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(functions, lowering))
        return lowering

    return register


def _require(condition: object, reason: str = "PyTorch rejects its operands") -> None:
    if not condition:
        raise Refusal(reason)


def _float(x: object, *ranks: int) -> None:
    _require(isinstance(x, Value) and x.dtype in FLOATS, "an operand is not a floating-point tensor")
    assert isinstance(x, Value)
    _require(not ranks or x.rank in ranks, f"an operand has {x.rank} axes")


def _pair(value: Pair) -> tuple[int, int]:
    items = tuple(value) if isinstance(value, Sequence) else (value,)
    _require(len(items) in (1, 2) and all(type(item) is int for item in items), "an option is not a pair of integers")
    return items[0], items[-1]


def _format(*images: Value) -> Order:
    """The memory order of a result that follows its operands' format."""
    last = any(layout.is_channels_last(image.shape, image.strides) for image in images)
    return _IMAGE if last else layout.row_major(images[0].rank)


# Contractions


@functools.cache
def capability(device: torch.device) -> tuple[int, int]:
    return (0, 0) if torch.version.hip else torch.cuda.get_device_capability(device)


def _contract(
    b: Builder, x: Value, w: Value, bias: Value | None, orders: tuple[Order, Order, Order], window: _core.Window
) -> Value:
    """`orders` has the axes of `x`, those of `w`, and the result's memory order."""
    operands = [operand for operand in (x, w, bias) if operand is not None]
    dtypes = {b.autocast if b.autocast and v.dtype != torch.float64 else v.dtype for v in operands}
    _require(len(dtypes) == 1 and all(operand.dtype in FLOATS for operand in operands), "its operands' types differ")
    dtype = dtypes.pop()
    if b.device.type == "cuda":
        _require(dtype in HALVES, f"there is no fast GPU kernel for it in {core_type(dtype)}")
        _require(capability(b.device) == (9, 0), "there is no fast kernel for it on this GPU")

    def operand(value: Value, order: Order) -> _core.Tensor:
        tensor = b.read(value, order)
        return tensor if tensor.dtype == core_type(dtype) else _core.cast(tensor, core_type(dtype))

    y = _core.conv(operand(x, orders[0]), operand(w, orders[1]), window)
    if bias is not None:
        _require(bias.shape == w.shape[:1], "its bias is not a vector of the output's width")
        y = _core.pointwise("add", [y, b.read(bias)], y.dtype)
    return b.result(y, orders[0], orders[2], dtype, *operands)


@_lowers(torch.conv2d)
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
    _require(groups == 1, "it is grouped")
    _float(input, 4)
    _float(weight, 4)
    size, stride, dilation = weight.shape[2:], _pair(stride), _pair(dilation)
    if padding == "same":
        _require(stride == (1, 1))
        total = [step * (taps - 1) for step, taps in zip(dilation, size, strict=True)]
        before, after = _pair([n // 2 for n in total]), _pair([n - n // 2 for n in total])
    else:
        before = after = _pair(0 if padding == "valid" else padding)  # type: ignore[arg-type]
    _require(min(before) >= 0 and min(*stride, *dilation) > 0 and input.shape[1] == weight.shape[1])
    window = _core.Window(size, stride, dilation, before, after)
    return _contract(b, input, weight, bias, (_IMAGE, _IMAGE, _format(input, weight)), window)


@_lowers(functional.linear)
def linear(b: Builder, input: Value, weight: Value, bias: Value | None = None) -> Value:
    _float(input)
    _float(weight, 2)
    _require(input.shape[-1] == weight.shape[1])
    order = layout.row_major(input.rank)
    return _contract(b, input, weight, bias, (order, (0, 1), order), _core.Window())


# Norms


def _per_channel(x: Value, *vectors: Value | None) -> None:
    for vector in filter(None, vectors):
        _float(vector)
        _require(vector.shape == x.shape[1:2])


def _track(b: Builder, state: Value, batch: _core.Tensor, scale: float, momentum: float | _core.Tensor) -> None:
    """Moves a running statistic toward `batch * scale`."""
    constant = b.graph.constant

    def apply(op: str, *args: _core.Tensor) -> _core.Tensor:
        return _core.pointwise(op, args, batch.dtype)

    if isinstance(momentum, _core.Tensor):
        keep, take = apply("sub", constant(1), momentum), apply("mul", momentum, constant(scale))
    else:
        keep, take = constant(1 - momentum), constant(momentum * scale)
    b.update(state, apply("fma", batch, take, apply("mul", b.latest(state), keep)))


def _count(b: Builder, counter: Value) -> _core.Tensor:
    _require(counter.dtype == torch.int64 and counter.shape == (1,), "its counter is not one int64")
    count = _core.pointwise("add", [b.latest(counter), b.graph.constant(1)], "int64")
    b.update(counter, count)
    return count


@_lowers(functional.batch_norm)
def batch_norm(
    b: Builder,
    input: Value,
    running_mean: Value | None,
    running_var: Value | None,
    weight: Value | None = None,
    bias: Value | None = None,
    training: bool = False,
    momentum: float | _core.Tensor = 0.1,
    eps: float = 1e-5,
) -> Value:
    _float(input, 2, 3, 4)
    _per_channel(input, running_mean, running_var, weight, bias)
    dtypes = {vector.dtype for vector in (running_mean, running_var, weight, bias) if vector}
    _require(dtypes <= {input.dtype} or (input.dtype in HALVES and dtypes == {torch.float32}), "its types differ")
    _require((running_mean is None) == (running_var is None) and (training or running_mean))
    _require(not any(state and state.leaves for state in (running_mean, running_var)))
    _require(eps > 0, "its eps is not positive")
    order = layout.channels_last(input.rank)
    x = b.read(input, order)
    gain, shift = (b.read(vector) if vector else None for vector in (weight, bias))
    if training:
        count = math.prod(input.shape) // input.shape[1]
        _require(count > 1, "it has one value per channel")
        y, mean, variance = _core.batch_norm(x, gain, shift, eps)
        if running_mean and running_var:
            _track(b, running_mean, mean, 1, momentum)
            _track(b, running_var, variance, count / (count - 1), momentum)
    else:
        assert running_mean and running_var
        y = _core.frozen_norm(x, gain, shift, b.read(running_mean), b.read(running_var), eps)
    return b.result(y, order, _format(input), input.dtype, input, weight, bias)


@_lowers(calls.batch_norm_layer)
def batch_norm_layer(b: Builder, module: nn.BatchNorm2d, x: Value, *state: Value | None) -> Value:
    weight, bias, mean, variance, batches = state
    _float(x, *((4,) if type(module) is nn.BatchNorm2d else (2, 3)))
    _require(is_constant((module.momentum, module.eps)), "its momentum or eps is not a Python number")
    momentum: float | _core.Tensor = module.momentum or 0.0
    if module.training and not module.track_running_stats:
        mean = variance = None
    elif module.training and batches:
        count = _count(b, batches)
        if module.momentum is None:
            wide = core_type(torch.promote_types(x.dtype, torch.float32))
            momentum = _core.pointwise("div", [b.graph.constant(1), _core.cast(count, wide)], wide)
    training = module.training or (mean is None and variance is None)
    return batch_norm(b, x, mean, variance, weight, bias, training, momentum, module.eps)


@_lowers(calls.frozen_norm_layer)
def frozen_norm_layer(b: Builder, module: nn.BatchNorm2d, x: Value, *state: Value) -> Value:
    vectors = state[:4]
    _require(is_constant(module.eps), "its eps is not a Python number")
    _float(x, 4)
    _require(all(vector and not vector.leaves for vector in vectors), "its buffers require gradients")
    _per_channel(x, *vectors)
    gain, shift, mean, variance = map(b.read, vectors)
    # It is written with plain arithmetic, which promotes. Under autocast only the plan's outputs need the wide type.
    dtype = functools.reduce(torch.promote_types, (vector.dtype for vector in vectors), x.dtype)
    tensor = b.read(x, _IMAGE)
    if dtype != x.dtype and not (b.autocast and dtype == torch.float32):
        tensor = _core.cast(tensor, core_type(dtype))
    y = _core.frozen_norm(tensor, gain, shift, mean, variance, module.eps)
    return b.result(y, _IMAGE, _elementwise_order(x), dtype, x)


# Pointwise ops


def _elementwise_order(x: Value) -> Order:
    _require(all(stride or size == 1 for size, stride in zip(x.shape, x.strides, strict=True)), "it reads a broadcast")
    return x.memory_order


def _axes(*operands: Value) -> Order:
    """The order in which the core already has an operand, or else the one that reads memory front to back."""
    return next((value.order for value in operands if value.tensor is not None), operands[0].memory_order)


@_lowers(functional.relu, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_)
def relu(b: Builder, input: Value, inplace: bool = False) -> Value:
    _float(input)
    order = _axes(input)
    y = _core.pointwise("relu", [b.read(input, order)])
    return b.result(y, order, _elementwise_order(input), input.dtype, input)


def _add(b: Builder, x: Value, y: Any, in_place: bool) -> Value:
    _float(x)
    _float(y, x.rank)
    _require(all(n in (1, m) for m, n in zip(x.shape, y.shape, strict=True)), "its first operand is broadcast")
    dtype = x.dtype if in_place else torch.promote_types(x.dtype, y.dtype)
    order = _axes(x, y)
    tensors = [b.read(x, order), b.read(y, order)]
    narrowed = [
        t.dtype for t, v in zip(tensors, (x, y), strict=True) if v.dtype == dtype and t.dtype != core_type(dtype)
    ]
    total = _core.pointwise("add", tensors, narrowed[0] if narrowed else core_type(dtype))
    return b.result(total, order, _elementwise_order(x), dtype, x, y)


@_lowers(torch.add, Tensor.add)
def add(b: Builder, input: Value, other: Value) -> Value:
    return _add(b, input, other, in_place=False)


@_lowers(Tensor.add_)
def add_(b: Builder, input: Value, other: Value | int) -> Value:
    if input.dtype == torch.int64 and type(other) is int and other == 1:  # A hand-written norm counts its batches.
        _count(b, input)
        return input
    return _add(b, input, other, in_place=True)


# Pooling


def _pool_window(x: Value, size: Pair, stride: Pair | None, padding: Pair, dilation: Pair = 1) -> _core.Window:
    _float(x, 4)
    size, padding, dilation = _pair(size), _pair(padding), _pair(dilation)
    stride = size if stride in (None, (), []) else _pair(stride)
    _require(min(*size, *stride, *dilation) > 0 and all(0 <= p <= n // 2 for p, n in zip(padding, size, strict=True)))
    return _core.Window(size, stride, dilation, padding, padding)


@_lowers(functional.max_pool2d, torch.max_pool2d)
def max_pool2d(
    b: Builder,
    input: Value,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    dilation: Pair = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Value:
    window = _pool_window(input, kernel_size, stride, padding, dilation)
    _require(math.prod(_pair(kernel_size)) < 256, "its window has more than 255 elements")
    y = _core.max_pool(b.read(input, _IMAGE), window, bool(ceil_mode))
    return b.result(y, _IMAGE, _format(input), input.dtype, input)


@_lowers(functional.avg_pool2d)
def avg_pool2d(
    b: Builder,
    input: Value,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    _require(divisor_override is None, "it has a divisor of its own")
    window = _pool_window(input, kernel_size, stride, padding)
    x = b.read(input, _IMAGE)
    whole = _pair(kernel_size) == input.shape[2:] and _pair(padding) == (0, 0)
    y = _core.mean(x, 1, 3) if whole else _core.avg_pool(x, window, bool(ceil_mode), bool(count_include_pad))
    return b.result(y, _IMAGE, _format(input), input.dtype, input)


@_lowers(functional.adaptive_avg_pool2d)
def adaptive_avg_pool2d(b: Builder, input: Value, output_size: int | Sequence[int | None]) -> Value:
    _float(input, 4)
    wanted = output_size if isinstance(output_size, Sequence) else (output_size, output_size)
    _require(len(wanted) == 2)
    sizes = [(old, old if new is None else new) for old, new in zip(input.shape[2:], wanted, strict=True)]
    _require(all(new > 0 and old % new == 0 for old, new in sizes), "its output size does not divide its input's")
    return avg_pool2d(b, input, [old // new for old, new in sizes])


@_lowers(torch.mean, Tensor.mean)
def mean(b: Builder, input: Value, dim: Pair = (), keepdim: bool = False) -> Value:
    _float(input, 4)
    _require(dim in ((2, 3), [2, 3], (-2, -1), [-2, -1], (-1, -2), [-1, -2]), "it is not over height and width")
    y = _core.mean(b.read(input, _IMAGE), 1, 3)
    if keepdim:
        return b.result(y, _IMAGE, layout.row_major(4), input.dtype, input)
    return b.result(_core.reshape(y, input.shape[:2]), (0, 1), (0, 1), input.dtype, input)


# Padding and views


@_lowers(functional.pad)
def pad(b: Builder, input: Value, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Value:
    _float(input, 4)
    _require(mode == "constant" and not value, "it does not pad with zeros")
    _require(len(pad) in (2, 4) and min(pad) >= 0 and max(pad) > 0, "it does not only add rows and columns")
    left, right, top, bottom = (*pad, 0, 0)[:4]
    y = _core.pad(b.read(input, _IMAGE), (0, top, left, 0), (0, bottom, right, 0))
    return b.result(y, _IMAGE, _format(input), input.dtype, input)


@_lowers(torch.reshape, Tensor.reshape)
def reshape(b: Builder, input: Value, *shape: Any) -> Value:
    _float(input)
    sizes = shape[0] if len(shape) == 1 and isinstance(shape[0], Sequence) else shape
    _require(sizes and all(type(size) is int and (size > 0 or size == -1) for size in sizes), "it is not given sizes")
    count = math.prod(input.shape)
    sizes = [count // -math.prod(sizes) if size == -1 else size for size in sizes]
    _require(min(sizes) > 0 and math.prod(sizes) == count)
    # PyTorch gives a view with other strides where it can. These are the cases in which its result is row-major.
    contiguous = layout.same_memory(input.shape, input.memory_order, layout.row_major(input.rank))
    _require(contiguous or sizes == [input.shape[0], count // input.shape[0]], "PyTorch may give a strided view")
    _require(contiguous or input.memory_order == _IMAGE, "PyTorch may give a strided view")
    order = layout.row_major(len(sizes))
    return b.result(_core.reshape(b.read(input), sizes), order, order, input.dtype, input)


@_lowers(Tensor.view)
def view(b: Builder, input: Value, *shape: Any) -> Value:
    _require(layout.same_memory(input.shape, input.memory_order, layout.row_major(input.rank)), "it is not contiguous")
    return reshape(b, input, *shape)


@_lowers(torch.flatten, Tensor.flatten)
def flatten(b: Builder, input: Value, start_dim: int = 0, end_dim: int = -1) -> Value:
    _require(all(-input.rank <= dim < input.rank for dim in (start_dim, end_dim)))
    start, end = start_dim % input.rank, end_dim % input.rank
    _require(start <= end)
    return reshape(b, input, *input.shape[:start], -1, *input.shape[end + 1 :])


VIEWS = {flatten, reshape, view}
# A plan is worth its call if it has one of these, or several other ops that it can merge.
HEAVY = {batch_norm, batch_norm_layer, conv2d, frozen_norm_layer, linear}
