"""`explain`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from spotweld._fuse.calibration import Calibration
from spotweld._fuse.inspection.drawing import draw
from spotweld._fuse.inspection.observer import Observer
from spotweld._fuse.inspection.rehearsal import rehearse
from spotweld._fuse.inspection.report import (
    CONVOLUTIONS,
    Fused,
    Kernel,
    Layer,
    Unfused,
    kernel_row,
    list_layers,
    list_unfused,
    plan_title,
    table,
)
from spotweld._fuse.install import require_module
from spotweld._fuse.lowering.builder import type_name
from spotweld._fuse.lowering.stretch import Stretch
from spotweld._fuse.program import Op


@dataclass(frozen=True, repr=False)
class Report:
    _steps: list[Fused | Unfused]

    @property
    def plans(self) -> list[Fused]:
        return [step for step in self._steps if isinstance(step, Fused)]

    @property
    def unfused(self) -> list[Unfused]:
        return [step for step in self._steps if isinstance(step, Unfused)]

    @property
    def layers(self) -> list[Layer]:
        """Those that `quantize` has seen, and that a plan runs."""
        return [layer for plan in self.plans for layer in plan.layers]

    def svg(self) -> str:
        """A drawing of each plan's kernels and the tensors between them, and of PyTorch's ops between the plans."""
        return draw(self._steps)

    def __repr__(self) -> str:
        header = ("pass", "kernel", "MB", "ops", "modules")
        parts = [table(plan_title(p, n), header, map(kernel_row, p.kernels)) for n, p in enumerate(self.plans, 1)]
        parts += [list_layers(self.layers)] if self.layers else []
        unfused = list_unfused("In PyTorch", self.unfused) if self.unfused else "Nothing stays in PyTorch."
        return "\n\n".join([self._summary(), *parts, unfused])

    def _summary(self) -> str:
        fused = sum(op in CONVOLUTIONS for plan in self.plans for op in plan.ops)
        total, plans = fused + sum(item.op in CONVOLUTIONS for item in self.unfused), len(self.plans)
        return f"{fused} of {total} convolution{'s' * (total != 1)}, {plans} plan{'s' * (plans != 1)}"


def explain(model: nn.Module, /, *inputs: Any, **keywords: Any) -> Report:
    """Reports what the model runs for these inputs once it is fused, under the current grad mode and autocast.

    It calls a copy of the model on copies of the inputs, and restores PyTorch's random number generators.
    """
    require_module("explain", model)
    return Report(rehearse(_Notes, model, inputs, keywords).steps)


class _Notes(Observer):
    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.steps: list[Fused | Unfused] = []

    def fused(self, stretch: Stretch, ops: list[Op], values: list[Any]) -> None:
        node = stretch.node
        kernels = tuple(
            Kernel(
                step["name"],
                step["segment"] == 1,
                tuple(step["ops"]),
                tuple(map(self.path, step["labels"])),
                step["bytes"],
                step["flops"],
            )
            for step in node.executable.steps()
        )
        names, modules = tuple(op.name for op in ops), tuple(self.path(op.label) for op in ops)
        layers = tuple(self._layer(*layer) for layer in stretch.layers)
        self.steps.append(Fused(self.path(), names, modules, kernels, layers, node.graph, node.compiled))

    def _layer(self, label: str, dtype: torch.dtype, calibration: Calibration) -> Layer:
        is_off = self._region is not None and self._region.rewrites.get("quantize") is False
        reason = calibration.objection or ("the rewrite is switched off" if is_off else "")
        return Layer(self.path(label), type_name(dtype if reason else calibration.dtype), calibration.error, reason)

    def unfused(self, item: Unfused) -> None:
        self.steps.append(item)
