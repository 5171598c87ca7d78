"""Warns if the first call of a fused model leaves every convolution to PyTorch."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

from torch import nn

from spotweld._fuse import calls
from spotweld._fuse.inspection.observer import Observer
from spotweld._fuse.inspection.report import CONVOLUTIONS, Unfused
from spotweld._fuse.interpreter import EXCLUDED
from spotweld._fuse.lowering.stretch import Stretch
from spotweld._fuse.program import Op
from spotweld._fuse.region import Region


class FirstCall:
    """A model's regions share one, since a program may only ever call a part, as a pipeline calls `vae.decode`."""

    def __init__(self) -> None:
        self._has_seen_convolution = False

    def __call__(self, region: Region, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._has_seen_convolution:
            return region.start(args, kwargs)
        tally = _Tally(region.module)
        with tally.active():
            result = tally.call(region, args, kwargs)
        self._has_seen_convolution = tally.has_fused or bool(tally.reasons)
        if tally.reasons and not tally.has_fused:
            reason = tally.reasons.most_common(1)[0][0]
            text = f"Spotweld fused no convolution of this {type(region.module).__name__}: {reason}"
            warnings.warn(f"{text}. `spotweld.explain` says more.", stacklevel=calls.users_frame()[0])
        return result


class _Tally(Observer):
    is_exact = False

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.has_fused = False
        self.reasons: Counter[str] = Counter()

    def wants(self, function: Callable[..., Any]) -> bool:
        return getattr(function, "__name__", None) in CONVOLUTIONS

    def fused(self, stretch: Stretch, ops: list[Op], values: list[Any]) -> None:
        self.has_fused |= any(op.name in CONVOLUTIONS for op in ops)

    def unfused(self, item: Unfused) -> None:
        if item.op in CONVOLUTIONS and item.reason != EXCLUDED:
            self.reasons[item.reason] += 1
