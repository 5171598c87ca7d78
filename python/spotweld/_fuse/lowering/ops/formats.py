"""The shape and the memory order that PyTorch gives a result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import torch

from spotweld import _torch
from spotweld._fuse.lowering import layout
from spotweld._fuse.lowering.builder import Builder, Operand, Value
from spotweld._fuse.lowering.layout import Order, Sizes
from spotweld._fuse.lowering.ops.common import require
from spotweld._fuse.primitives import norm
from spotweld._fuse.program import REJECTED, Refusal
from spotweld.graph import Tensor

IMAGE = layout.channels_last(4)


class _Layout(NamedTuple):
    shape: Sizes
    strides: Sizes


class _Tiny(NamedTuple):
    shape: Sizes
    order: Order
    dtype: torch.dtype


def image_format(*images: Value) -> Order:
    """The memory order of a result that follows its operands' format."""
    last = any(layout.is_channels_last(image.shape, image.strides) for image in images)
    return (layout.channels_last if last else layout.row_major)(images[0].rank)


def conv_format(
    b: Builder, x: Value, w: Value, dtype: torch.dtype, is_transposed: bool, groups: int, *window: Sequence[int]
) -> Order:
    """The memory order of a convolution's result. `window` is stride, padding, dilation and output padding."""
    if x.rank == 3:  # It runs as a plane of height 1, from a contiguous input.
        (filters, channels, taps), (*outer, step) = w.shape, w.strides
        last = layout.is_channels_last((filters, channels, 1, taps), (*outer, taps * step, step))
        return (layout.channels_last if last else layout.row_major)(3)
    order = image_format(x, w)
    if x.rank == 4 or b.device.type == "cuda" or order == layout.row_major(5):
        return order
    # Of the CPU's kernels for volumes, only oneDNN's keeps the channels last.
    with _torch.without_torch_function(), _torch.without_torch_dispatch():
        like = [torch.empty((), dtype=dtype).expand(value.shape) for value in (x, w)]
        backend = _torch.conv_backend(*like, None, *window[:3], is_transposed, window[3], groups)
    return layout.row_major(5) if backend.name.startswith("Slow") else order


def probe(b: Builder, image: Value, function: Callable[..., Any], *options: Any) -> tuple[torch.dtype, Order]:
    """The type and the memory order of a result, where those differ among PyTorch's devices and versions."""
    tiny = _Tiny((2, 8, 4, 4, 4)[: image.rank], image_format(image), image.dtype)
    return _call_on_tiny(b.device, b.autocast, function, tiny, *options)


def rehearse(b: Builder, function: Any, x: Value, order: Order, *others: Any) -> tuple[torch.dtype, Order]:
    """The same of a result like `x`, from a call on tiny tensors. Refuses types that PyTorch does not combine."""

    def tiny(value: Value, order: Order) -> _Tiny:
        return _Tiny(tuple(min(size, 2) for size in value.shape), order, value.dtype)

    rest = [tiny(other, layout.row_major(other.rank)) if isinstance(other, Value) else other for other in others]
    try:
        return _call_on_tiny(b.device, b.autocast, function, tiny(x, order), *rest)
    except (IndexError, RuntimeError):
        raise Refusal(REJECTED) from None


@layout.remembered
def _call_on_tiny(device: torch.device, _autocast: object, function: Any, *operands: Any) -> tuple[torch.dtype, Order]:
    def made(x: Any) -> Any:
        return torch.empty_permuted(x.shape, x.order, dtype=x.dtype, device=device) if type(x) is _Tiny else x

    with _torch.without_torch_function(), _torch.without_torch_dispatch():
        y = function(*map(made, operands))
        return y.dtype, layout.order_of(tuple(y.shape), y.stride())


def norm_strides(device: torch.device, x: Value, vectors: Sequence[Value | None], options: norm.Options) -> Sizes:
    """Those of a batch norm's result. The backends agree on the usual layouts only."""
    rows, last = layout.row_major(x.rank), layout.channels_last(x.rank)
    suggested = image_format(x)
    if x.strides == layout.dense_strides(x.shape, rows):
        return x.strides
    if device.type == "cpu":
        dense = (order for order in (rows, last)[: 1 + (x.rank > 3)] if is_dense(x, order))
        return layout.dense_strides(x.shape, next(dense, suggested))
    if x.strides == layout.dense_strides(x.shape, suggested) or _norm_in_cudnn(device, x, vectors, options):
        return layout.dense_strides(x.shape, suggested)
    return x.strides if is_dense(x, x.memory_order) else layout.dense_strides(x.shape, elementwise_order(x))


def _norm_in_cudnn(device: torch.device, x: Value, vectors: Sequence[Value | None], options: norm.Options) -> bool:
    like = [v and torch.empty((), dtype=v.dtype, device=device).expand(v.shape) for v in (x, *vectors)]
    backend = _torch.batch_norm_backend(*like, options.training, options.eps)
    return options.group is None and backend.name == "Cudnn"


def elementwise_order(*operands: Operand) -> Order:
    """The memory order of a pointwise result, as PyTorch's `TensorIterator` finds it."""
    layouts = tuple([_Layout(x.shape, x.strides) for x in operands if isinstance(x, Value)])
    return _iteration_order(layouts, has_number=len(layouts) < len(operands))


@layout.remembered
def _iteration_order(values: tuple[_Layout, ...], has_number: bool) -> Order:
    shape = broadcast_shape(values)
    rank = len(shape)
    if not has_number and all(value.shape == shape for value in values):
        for usual in (layout.row_major(rank), IMAGE)[: 1 + (rank == 4)]:
            if all(is_dense(value, usual) for value in values):
                return usual

    def strides(value: _Layout) -> list[int]:
        missing = rank - len(value.shape)
        own = zip(value.shape, value.strides, shape[missing:], strict=True)
        return [0] * missing + [stride if size == full else 0 for size, stride, full in own]

    def outer(first: int, second: int) -> bool | None:
        """Whether `first` lies outside `second`, by the first operand that tells them apart."""
        for steps in map(strides, values):
            if steps[first] and steps[second] and (steps[first] != steps[second] or shape[first] > shape[second]):
                return steps[first] >= steps[second]
        return None

    # An insertion sort from the innermost axis, which passes over the pairs that nothing decides.
    axes = list(reversed(range(rank)))
    for start in range(1, rank):
        moving = start
        for other in reversed(range(start)):
            swap = outer(axes[other], axes[moving])
            if swap:
                axes[other], axes[moving], moving = axes[moving], axes[other], other
            elif swap is not None:
                break
    return tuple(reversed(axes))


def elementwise_result(b: Builder, y: Tensor, operands: Sequence[Operand], in_place: bool) -> Value:
    """An op in place keeps its first operand's strides."""
    result = b.result(y, elementwise_order(*operands), *operands)
    if in_place and isinstance(operands[0], Value):
        result.strides = operands[0].strides
    return result


def broadcast_shape(values: Sequence[Value | _Layout]) -> Sizes:
    return _broadcast(*[value.shape for value in values])


@layout.remembered
def _broadcast(*shapes: Sizes) -> Sizes:
    axes = [set(sizes) - {1} for sizes in zip_longest(*map(reversed, shapes), fillvalue=1)]
    require(all(len(sizes) <= 1 for sizes in axes))
    return tuple(max(sizes, default=1) for sizes in reversed(axes))


def is_dense(x: Value | _Layout, order: Order) -> bool:
    dense = layout.dense_strides(x.shape, order)
    return all(size == 1 or have == want for size, have, want in zip(x.shape, x.strides, dense, strict=True))
