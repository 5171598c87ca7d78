"""Runs a plain model, to see what reaches its layers, and what rounding one of them does to its results."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from spotweld._fuse import calls
from spotweld._fuse.inspection.rounding import Histogram, rounded, rounded_filter
from spotweld._fuse.lowering.builder import HALVES
from spotweld._fuse.lowering.ops.contractions import TRANSPOSED, is_contraction

_ALIGNED_CHANNELS = 16
_MAX_DEPTH = 1 << 15
_FEW_ROWS = 1024  # Below this, reading the weights takes longer than the products.


@dataclass
class Product:
    """A layer's call of a convolution or of `linear`."""

    function: Callable[..., Tensor]
    x: Tensor
    w: Tensor
    options: tuple[Any, ...]
    keywords: dict[str, Any]

    @property
    def output_axis(self) -> int:
        return int(self.function in TRANSPOSED)

    def __call__(self, x: Tensor, w: Tensor) -> Tensor:
        return self.function(x, w, *self.options, **self.keywords)

    def objection(self) -> str:
        """To its shapes. It does not depend on the size of the images, nor on their number unless they are vectors."""
        x, w = self.x, self.w
        if w.dim() < 2:
            return "its weight is a vector"
        outputs, inputs = w.shape[self.output_axis], w.shape[1 - self.output_axis]
        if self.keywords.get("groups", (*self.options, *[1] * 5)[4]) != 1:
            return "it is grouped"
        if inputs % _ALIGNED_CHANNELS or outputs % _ALIGNED_CHANNELS or not w.numel():
            return f"its channels are no multiple of {_ALIGNED_CHANNELS}"
        if w.numel() // outputs > _MAX_DEPTH:
            return "its sums are too long"
        rows = x.numel() // inputs
        return "it has too few rows to gain" if rows <= len(x) and rows < _FEW_ROWS else ""


def widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in HALVES else value


class _Products(TorchFunctionMode):
    """Hands some layers' calls to a function, with the layer's path. It also undoes the forward's casts to 16 bits."""

    def __init__(self, paths: Mapping[nn.Module, str], handle: Callable[[str, Product], Tensor]) -> None:
        super().__init__()
        self._paths = paths
        self._handle = handle

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        kwargs = dict(kwargs or {})
        if not is_contraction(func) or (path := self._paths.get(calls.running_module())) is None:
            return widened(func(*args, **kwargs))
        x, w, *options = list(args) + [kwargs.pop(name) for name in ("input", "weight")[len(args) :]]
        return widened(self._handle(path, Product(func, x, w, tuple(options), kwargs)))


@dataclass
class Seen:
    """All that has reached a layer."""

    inputs: Histogram = field(default_factory=Histogram)
    objections: set[str] = field(default_factory=set)


def watching(paths: Mapping[nn.Module, str], seen: dict[str, Seen]) -> TorchFunctionMode:
    def watch(path: str, product: Product) -> Tensor:
        y = product(product.x, product.w)
        layer = seen.setdefault(path, Seen())
        layer.inputs.add(product.x)
        layer.objections.add(product.objection())
        return y

    return _Products(paths, watch)


@contextmanager
def rounding(paths: Mapping[nn.Module, str], limit: float, dtype: torch.dtype) -> Iterator[None]:
    """Rounds these layers' operands. An input is rounded in place, since a plan's residual add reads it so too."""
    originals: list[tuple[Tensor, Tensor]] = []

    def multiply(_: str, product: Product) -> Tensor:
        x = rounded(product.x, limit, dtype)
        if 0 not in product.x.stride():
            originals.append((product.x, product.x.clone()))
            product.x.copy_(x)
        return product(x, rounded_filter(product.w, product.output_axis, dtype))

    with _Products(paths, multiply):
        yield
    for x, original in reversed(originals):  # It may be a weight, or a tensor that the model keeps.
        x.copy_(original)


def distance(results: list[Tensor], references: list[Tensor]) -> float:
    """The largest of any result, in L2 and relative to that result's spread."""
    if [y.shape for y in results] != [y.shape for y in references]:
        return math.inf
    errors = [0.0]
    for y, reference in zip(results, references, strict=True):
        finite = reference.isfinite()
        y, reference = y[finite].double(), reference[finite].double()
        if error := (y - reference).norm():
            errors.append((error / ((reference - reference.mean()).norm() or reference.norm())).item())
    return math.inf if any(map(math.isnan, errors)) else max(errors)
