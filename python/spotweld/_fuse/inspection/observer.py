"""Follows one call of a fused model: each plan, each op that a program leaves to PyTorch, and each convolution or norm
in code that runs as it is written."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from spotweld import _torch
from spotweld._fuse import calls
from spotweld._fuse.inspection.report import CONVOLUTIONS, Unfused
from spotweld._fuse.interpreter import EXCLUDED, Interpreter
from spotweld._fuse.lowering.stretch import Stretch
from spotweld._fuse.primitives import norm
from spotweld._fuse.program import Op, is_within, join
from spotweld._fuse.region import Region, active_observer

_NORMS = {"batch_norm", "batch_norm_elemt", "group_norm", "instance_norm", "layer_norm", "rms_norm"}


def is_convolution_or_norm(function: Callable[..., Any]) -> bool:
    name = getattr(function, "__name__", None)
    return name in CONVOLUTIONS or name in _NORMS or function in calls.LAYERS or function is norm.normalize


class Observer:
    """While it is active, regions hand their calls to it. Subclasses override the events that they want."""

    # Whether a tape labels each op with its very module and line. Its programs then differ from an unobserved call's.
    is_exact = True

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self._region: Region | None = None  # The innermost one that is running.

    def traced(self, interpreter: Interpreter, values: list[Any], args: Any, kwargs: dict[str, Any]) -> None:
        """The current region is about to run as a program."""

    def fused(self, stretch: Stretch, ops: list[Op], values: list[Any]) -> None:
        """A plan is about to run."""

    def produced(self, outputs: Sequence[Tensor]) -> None:
        """It has run."""

    def passed(self, name: str, tensors: Sequence[Tensor]) -> None:
        """A tape has let PyTorch make a call that it does not report as an op, such as `item`."""

    def trips(self, function: Callable[..., Any]) -> bool:
        """Whether to hear of a call in code that runs as it is written."""
        return is_convolution_or_norm(function)

    def wants(self, function: Callable[..., Any]) -> bool:
        """Whether to hear of a call that a tape leaves to PyTorch. Finding its module and its line takes time."""
        return True

    def refused(self, op: Op, reason: str) -> None:
        self.unfused(Unfused(self.path(op.label), op.name, reason, op.source))

    def untraced(self, reason: str) -> None:
        self.unfused(Unfused(self.path(), "forward", reason, calls.source()))

    def unfused(self, item: Unfused) -> None:
        """Something runs in PyTorch."""

    @property
    def module(self) -> nn.Module:
        return self._region.module if self._region else self.model

    def path(self, label: str = "") -> str:
        """The path in the model of one in the current region."""
        return join(self._path_of(self.module), label)

    def observe(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any], reason: str) -> Any:
        """Calls a function. `reason` says why its ops outside all regions are not fused."""
        with self.active(), _Tripwire(self.trips, functools.partial(self._tripped, reason)):
            return function(*args, **kwargs)

    def call(self, region: Region, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self.inside(region), _Tripwire.lifted():
            return region.start(args, kwargs, self)

    def as_written(self, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any], reason: str) -> Any:
        self.untraced(reason)
        return self.observe(forward, args, kwargs, f"a forward runs as written: {reason}")

    @contextmanager
    def active(self) -> Iterator[None]:
        token = active_observer.set(self)
        try:
            yield
        finally:
            active_observer.reset(token)

    @contextmanager
    def inside(self, region: Region) -> Iterator[None]:
        outer, self._region = self._region, region
        try:
            yield
        finally:
            self._region = outer

    def _tripped(self, reason: str, op: str) -> None:
        path = self._paths.get(id(calls.running_module()), self.path())
        excluded = is_within(path, map(self.path, self._region.exclude if self._region else ()))
        self.unfused(Unfused(path, op, EXCLUDED if excluded else reason, calls.source()))

    def _path_of(self, module: nn.Module) -> str:
        return self._paths.get(id(module), type(module).__name__)

    @functools.cached_property
    def _paths(self) -> dict[int, str]:
        return {id(module): path for path, module in self.model.named_modules()}


class _Tripwire(TorchFunctionMode):
    def __init__(self, trips: Callable[[Callable[..., Any]], bool], report: Callable[[str], None]) -> None:
        super().__init__()
        self._trips = trips
        self._report = report

    @staticmethod
    def lifted() -> AbstractContextManager[object]:
        """A region would take a tripwire for someone who wants to see each op."""
        return _torch.without_top_function_mode() if type(_torch.top_function_mode()) is _Tripwire else nullcontext()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if not torch.compiler.is_compiling() and self._trips(func):
            self._report(calls.name(func))
        return func(*args, **(kwargs or {}))
