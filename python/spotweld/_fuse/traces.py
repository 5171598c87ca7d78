"""Finds the trace that serves a call of a module, or makes one."""

from __future__ import annotations

import functools
import logging
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn

from spotweld import _torch
from spotweld._fuse import modes
from spotweld._fuse.deferral.forecast import Step
from spotweld._fuse.deferral.placeholder import Foresight, Placeholder, class_of
from spotweld._fuse.interpreter import Interpreter
from spotweld._fuse.program import Refusal, is_constant
from spotweld._fuse.tracing.guard import Guard
from spotweld._fuse.tracing.sandbox import Sandbox
from spotweld._fuse.tracing.sizes import Dependence

_log = logging.getLogger("spotweld")

MAX_TRACES = 8
_MAX_SKETCHES = MAX_TRACES - 2  # Each makes a batch new, and the outermost forward's patience must outlast them.
_RETRY_PERIOD = 64
CHANGING = "its ops or their constants change from call to call"


class Trace(NamedTuple):
    """It serves a call with the same key and sizes, for as long as its guard holds."""

    key: object  # The modes, the arguments' kinds, and the constants among them.
    guard: Guard
    interpreter: Interpreter | None  # None if the forward is not plain.
    step: Step | None
    # Whether the forward takes containers or asks about its results. Then the step only spares a tape that Python, and
    # where it cannot wait as a whole, the forward runs.
    is_sketch: bool
    dependence: Dependence
    sizes: list[object]


class Patience:
    """Tracing or planning at every call would cost more than fusion saves."""

    def __init__(self) -> None:
        self.misses = 0  # Less the hits since, so that a rare hit among changing sizes starts nothing anew.
        self._skipped = 0

    def note(self, is_hit: bool) -> None:
        self.misses = max(self.misses - 1, 0) if is_hit else min(self.misses + 1, 2 * MAX_TRACES)

    def may_try(self) -> bool:
        if self.misses < MAX_TRACES or _torch.is_checkpointing():  # Both runs of a checkpoint must make the same plans.
            return True
        self._skipped += 1
        return self._skipped % _RETRY_PERIOD == 0


class Traces:
    def __init__(self, module: nn.Module, inner: Any, rewrites: dict[str, bool], exclude: tuple[str, ...]) -> None:
        """The arguments are the region's."""
        self.kept: tuple[Trace, ...] = ()  # The latest to be used comes first.
        self._module, self._inner = module, inner
        self._rewrites, self._exclude = rewrites, exclude
        self._sketches = 0  # So far.
        self._patience = Patience()

    def find(
        self, now: object, args: tuple[Any, ...], kwargs: dict[str, Any], may_sketch: bool = False
    ) -> tuple[Trace, list[Any], list[Any]] | None:
        """The trace for a call, its program's first registers, and the lists among the arguments."""
        key: list[object] = [now, *kwargs]
        tensors: list[Tensor] = []
        containers: list[Any] = []
        is_known = _describe((*args, *kwargs.values()) if kwargs else args, key, tensors, containers)
        if not is_known or (containers and not may_sketch):
            return None
        if found := self._known(key, tensors):
            trace, values = found
        else:
            self.kept = traces = tuple([trace for trace in self.kept if not trace.guard.is_obsolete()])
            may_try = self._patience.may_try() and not modes.is_disabled()
            self._patience.note(False)
            if not may_try:
                return None
            trace = self._trace(key, args, kwargs, tensors, may_sketch, bool(containers))
            self.kept, values = (trace, *traces[: MAX_TRACES - 1]), trace.guard.load(tensors)
        if not trace.is_sketch:
            return trace, values, []
        lists = [each for each in containers if type(each) is list]
        # The forward may know one of them by another name too.
        return (trace, values, lists) if may_sketch and not any(map(trace.guard.watches, lists)) else None

    def _known(self, key: object, tensors: list[Tensor]) -> tuple[Trace, list[Any]] | None:
        traces = self.kept
        for index, trace in enumerate(traces):
            if trace.key == key and trace.guard.holds():
                values = trace.guard.load(tensors)
                if trace.dependence.measure(values) == trace.sizes:
                    if index:
                        self.kept = (trace, *traces[:index], *traces[index + 1 :])
                    if self._patience.misses:
                        self._patience.note(True)
                    return trace, values
        return None

    def _trace(
        self, key: object, args: Any, kwargs: Any, tensors: list[Tensor], may_sketch: bool, has_containers: bool
    ) -> Trace:
        sandbox = Sandbox(Foresight() if may_sketch else None)
        stand_in = functools.partial(sandbox.argument, class_of=class_of)
        try:
            symbols = list(map(stand_in, args)), {name: stand_in(arg) for name, arg in kwargs.items()}
            program = sandbox.trace(self._module, self._inner, *symbols).excluding(self._exclude)
            if is_sketch := has_containers or bool(program.assumed):
                self._sketches += 1
                if self._sketches > _MAX_SKETCHES:
                    raise Refusal(CHANGING)
            interpreter = None if is_sketch else Interpreter(program, self._rewrites)
            step, dependence = Step(program, len(sandbox.guard.names)), sandbox.recorder.dependence
        except Refusal as refusal:
            _log.debug("The forward of %s runs at every call: %s", type(self._module).__name__, str(refusal))
            # A forward that raised may only have disliked this input's shape.
            interpreter, step, is_sketch = None, None, False
            dependence = Dependence("shape" if refusal.__cause__ else None)
            dependence.attributes = sandbox.recorder.dependence.attributes
        sizes = dependence.measure(sandbox.guard.load(tensors))
        return Trace(key, sandbox.guard, interpreter, step, is_sketch, dependence, sizes)


def _describe(items: Iterable[Any], key: list[object], tensors: list[Tensor], containers: list[Any]) -> bool:
    """Sorts arguments into the three lists. False if no trace could take them, as with a list that comes twice."""
    for item in items:
        kind = class_of(item) if type(item) is Placeholder else type(item)
        if (kind is Tensor or kind is nn.Parameter) and not item.is_nested:
            tensors.append(item)
            key.append(kind)
        elif is_constant(item):
            key.append((item, repr(item)))  # (1,) equals (1.0,), and 0.0 equals -0.0.
        elif kind is tuple or (kind is list and id(item) not in map(id, containers)):
            key += kind, len(item)
            containers.append(item)
            if not _describe(item, key, tensors, containers):
                return False
        else:
            return False
    return True
