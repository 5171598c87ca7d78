"""The parts of what `explain` returns: which kernels a model runs, and what stays in PyTorch."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from spotweld import _core
from spotweld._plan import Plan
from spotweld.graph import Graph

_MAX_CELL = 56
CONVOLUTIONS = {"convolution", *(f"{kind}{rank}d" for kind in ("conv", "conv_transpose") for rank in (1, 2, 3))}


@dataclass(frozen=True)
class Kernel:
    """One launch."""

    name: str
    backward: bool
    ops: tuple[str, ...]
    modules: tuple[str, ...]
    bytes: int
    flops: int


@dataclass(frozen=True)
class Layer:
    """A call of a quantized model's layer. `error` is how far rounding it alone has moved the model's results."""

    module: str
    dtype: str
    error: float | None
    reason: str  # Why it is not in 8 bits.


@dataclass(frozen=True)
class Fused:
    """One call of a plan. `ops` names the PyTorch calls that it replaces, and `modules` the modules that make them."""

    module: str
    ops: tuple[str, ...]
    modules: tuple[str, ...]
    kernels: tuple[Kernel, ...]
    layers: tuple[Layer, ...]
    _graph: Graph = field(repr=False, compare=False)  # To plan it for another device.
    _compiled: _core.Compiled = field(repr=False, compare=False)

    @functools.cached_property
    def plan(self) -> Plan:
        """To tune, save or call. Its tuning serves every model that is planned from then on."""
        return Plan(self._compiled)


@dataclass(frozen=True)
class Unfused:
    """An op that PyTorch runs. The op "forward" is a module's own code; its children may still be fused."""

    module: str
    op: str
    reason: str
    source: str = ""  # The file and the line that led to it.


def plan_title(plan: Fused, number: int) -> str:
    size = megabytes(sum(kernel.bytes for kernel in plan.kernels))
    return f"Plan {number}, in {module_name(plan.module)}: {len(plan.ops)} ops, {len(plan.kernels)} kernels, {size} MB"


def kernel_contents(kernel: Kernel) -> tuple[str, str]:
    """Its ops and its modules, each named once."""
    return " ".join(dict.fromkeys(kernel.ops)), " ".join(dict.fromkeys(kernel.modules))


def shortened(text: str, room: int) -> str:
    return text if len(text) <= room else text[: room - 3] + "..."


def list_unfused(title: str, items: Iterable[Unfused]) -> str:
    rows = ((module_name(item.module), item.op, item.reason, item.source) for item in items)
    return table(title, ("module", "op", "why", "where"), rows)


def list_layers(layers: Sequence[Layer]) -> str:
    narrow = [layer for layer in layers if not layer.reason]
    error = math.hypot(*(layer.error or 0 for layer in narrow))
    title = f"{len(narrow)} of {len(layers)} layers in 8 bits, with an error of about {error:.1%} together"
    rows = ((module_name(x.module), x.dtype, "" if x.error is None else f"{x.error:.2%}", x.reason) for x in layers)
    return table(title, ("module", "type", "error", "why not 8 bits"), rows)


def module_name(path: str) -> str:
    return path or "(model)"


def megabytes(count: int) -> str:
    return f"{count / 1e6:.2f}"


def kernel_row(kernel: Kernel) -> tuple[str, ...]:
    cells = (shortened(text, _MAX_CELL) for text in kernel_contents(kernel))
    return "backward" if kernel.backward else "forward", kernel.name, megabytes(kernel.bytes), *cells


def table(title: str, header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    aligns = [">" if name in ("MB", "error") else "<" for name in header]
    cells = ([f"{c:{align}{width}}" for c, align, width in zip(line, aligns, widths, strict=True)] for line in lines)
    return "\n".join([title, *("  " + "  ".join(line).rstrip() for line in cells)])
