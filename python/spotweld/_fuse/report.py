"""`explain`: which kernels a model runs, and what stays in PyTorch."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from spotweld import _core
from spotweld._fuse.plan import Plan
from spotweld._fuse.program import Op, map_leaves
from spotweld._fuse.region import Region, fuse, observers

_MAX_CELL = 56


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
class Fused:
    """One call of a plan. `ops` names the PyTorch calls that it replaces."""

    module: str
    ops: tuple[str, ...]
    kernels: tuple[Kernel, ...]
    # For benchmarks, and for compiling the same graph for another device.
    _graph: _core.Graph = field(repr=False, compare=False)
    _executable: _core.Executable = field(repr=False, compare=False)


@dataclass(frozen=True)
class Unfused:
    """An op that PyTorch runs. The op "forward" is a module's own code; its children may still be fused."""

    module: str
    op: str
    reason: str


@dataclass(frozen=True, repr=False)
class Report:
    plans: list[Fused]
    unfused: list[Unfused]

    def __repr__(self) -> str:
        parts = []
        for number, plan in enumerate(self.plans, 1):
            total = _megabytes(sum(kernel.bytes for kernel in plan.kernels))
            title = (
                f"Plan {number}, in {_name(plan.module)}: {len(plan.ops)} ops, {len(plan.kernels)} kernels, {total} MB"
            )
            parts.append(_table(title, ("pass", "kernel", "MB", "ops", "modules"), map(_row, plan.kernels)))
        if not self.plans:
            parts.append("Nothing is fused.")
        if not self.unfused:
            return "\n\n".join([*parts, "Nothing stays in PyTorch."])
        rows = [(_name(item.module), item.op, item.reason) for item in self.unfused]
        return "\n\n".join([*parts, _table("In PyTorch", ("module", "op", "why"), rows)])


def explain(model: nn.Module, /, *inputs: Any, **keywords: Any) -> Report:
    """Reports what the model runs for these inputs once it is fused, under the current grad mode and autocast.

    It calls a copy of the model on copies of the inputs, and restores PyTorch's random number generators.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"explain: expected a torch.nn.Module, got {type(model).__name__}")
    # Pruning and `weight_norm` keep a computed weight in an attribute, which `deepcopy` rejects.
    # It rejects process groups too, which the copy shares.
    kinds = (Tensor, torch.distributed.ProcessGroup)
    attributes = [value for module in model.modules() for value in vars(module).values() if isinstance(value, kinds)]
    twin = copy.deepcopy(model, {id(value): _copy(value) for value in attributes})
    if not any(isinstance(vars(module).get("forward"), Region) for module in twin.modules()):
        fuse(twin)

    report = Report([], [])
    paths = {id(module): path for path, module in twin.named_modules()}
    token = observers.set(lambda module: _Notes(report, paths.get(id(module), type(module).__name__)))
    try:
        tensors = [*twin.parameters(), *twin.buffers(), *inputs, *keywords.values()]
        gpus = {tensor.device.index for tensor in tensors if isinstance(tensor, Tensor) and tensor.is_cuda}
        with torch.random.fork_rng(sorted(gpus)):
            twin(*map_leaves(_copy, inputs), **map_leaves(_copy, keywords))
    finally:
        observers.reset(token)
        for module in twin.modules():  # Without its regions, the copy need not wait for the garbage collector.
            vars(module).pop("forward", None)
    return report


def _copy(value: Any) -> Any:
    """Keeps a tensor's strides and alignment, which decide its plan."""
    if type(value) is not Tensor:
        return value
    twin = copy.deepcopy(value.detach()).requires_grad_(value.requires_grad)
    return twin if value.is_leaf else twin.clone()


@dataclass(frozen=True)
class _Notes:
    report: Report
    path: str

    def fused(self, plan: Plan, ops: list[Op]) -> None:
        kernels = tuple(
            Kernel(
                step["name"],
                step["segment"] == 1,
                tuple(step["ops"]),
                tuple(map(self._join, step["labels"])),
                step["bytes"],
                step["flops"],
            )
            for step in plan.executable.steps()
        )
        self.report.plans.append(Fused(self.path, tuple(op.name for op in ops), kernels, plan.graph, plan.executable))

    def refused(self, op: Op | None, reason: str) -> None:
        item = Unfused(self._join(op.label), op.name, reason) if op else Unfused(self.path, "forward", reason)
        self.report.unfused.append(item)

    def _join(self, label: str) -> str:
        return f"{self.path}.{label}".strip(".")


def _name(path: str) -> str:
    return path or "(model)"


def _megabytes(count: int) -> str:
    return f"{count / 1e6:.2f}"


def _row(kernel: Kernel) -> tuple[str, ...]:
    lists = (" ".join(dict.fromkeys(names)) for names in (kernel.ops, kernel.modules))
    cells = (text if len(text) <= _MAX_CELL else text[: _MAX_CELL - 3] + "..." for text in lists)
    return "backward" if kernel.backward else "forward", kernel.name, _megabytes(kernel.bytes), *cells


def _table(title: str, header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    aligns = [">" if name == "MB" else "<" for name in header]
    cells = ([f"{c:{align}{width}}" for c, align, width in zip(line, aligns, widths, strict=True)] for line in lines)
    return "\n".join([title, *("  " + "  ".join(line).rstrip() for line in cells)])
