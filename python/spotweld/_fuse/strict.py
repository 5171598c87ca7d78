"""`fuse(strict=True)`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from spotweld import _core
from spotweld._fuse import modes
from spotweld._fuse.deferral import tape
from spotweld._fuse.deferral.telling import FAST_PATH, own_objection
from spotweld._fuse.inspection.backup import Backup
from spotweld._fuse.inspection.observer import Observer, is_convolution_or_norm
from spotweld._fuse.inspection.report import Unfused, list_unfused
from spotweld._fuse.interpreter import EXCLUDED
from spotweld._fuse.lowering.speed import SLOWER
from spotweld._fuse.lowering.verdict import DECLINED
from spotweld._fuse.program import Op
from spotweld._fuse.region import Region, active_observer


class StrictRegion(Region):
    """The outermost one lets a call finish, so that its error can list everything. Saved models name this class."""

    _passed: object = None

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling() or active_observer.get() or modes.thread.is_disabled or modes.is_disabled():
            return super()._run(args, kwargs)
        if running := tape.active():  # That of a parent which is not strict.
            with running.suspended():
                return self._run(args, kwargs)
        # Copying the buffers at every call would be too slow, and a call like the last one seldom fails.
        tensors = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, Tensor)]
        situation = modes.current(), self.module.training, [(x.dtype, x.device) for x in tensors]
        backup = Backup(() if situation == self._passed else self.module.modules())

        audit = _Audit(self.module)
        with audit.active():
            result = audit.call(self, args, kwargs)
        self._passed = None if audit.faults else situation
        if not audit.faults:
            return result
        backup.restore()
        raise _core.Error(list_unfused("fuse: strict=True, but these stay in PyTorch", dict.fromkeys(audit.faults)))


class _Audit(Observer):
    """It runs at every call, so it finds no module's path until there is a fault."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.faults: list[Unfused] = []

    def wants(self, function: Callable[..., Any]) -> bool:
        return is_convolution_or_norm(function)

    def refused(self, op: Op, reason: str) -> None:
        if reason not in (EXCLUDED, SLOWER, DECLINED) and is_convolution_or_norm(op.function):
            super().refused(op, reason)

    def untraced(self, reason: str) -> None:
        if own_objection(self.module) == FAST_PATH:  # Its norms run inside one op of PyTorch's.
            super().untraced(reason)

    def unfused(self, item: Unfused) -> None:
        if item.reason != EXCLUDED:
            self.faults.append(item)
