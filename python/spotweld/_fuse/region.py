"""The object that `fuse` puts in place of a module's forward."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from contextvars import ContextVar
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from spotweld import _torch
from spotweld._fuse import calls, modes
from spotweld._fuse.deferral import tape
from spotweld._fuse.deferral.tape import Memory, Tape
from spotweld._fuse.deferral.telling import FAST_PATH, NODE_HOOK, Survey, own_objection
from spotweld._fuse.program import Refusal
from spotweld._fuse.traces import CHANGING, Patience, Traces
from spotweld._fuse.tracing.sandbox import FusedForward

_KEPT = "_spotweld_region"  # The attribute in which a module keeps its region while a wrapper is its forward.
_INTERCEPTED = "a PyTorch transform, tracer or mode is active"

# Regions hand their calls to it, by its method `call`.
active_observer: ContextVar[Any] = ContextVar("active_observer", default=None)


class Region(FusedForward):
    """Runs a module's forward as a traced program if it is plain, and otherwise under a tape."""

    # `functools.wraps` would copy a `__dict__`.
    __slots__ = (
        "_deferring",
        "_may_be_plain",
        "_memory",
        "_survey",
        "_traces",
        "exclude",
        "first_call",
        "inner",
        "module",
        "rewrites",
    )

    def __new__(cls, module: nn.Module, *_: Any) -> Any:
        return super().__new__(_subclass(cls, type(module)))

    def __init__(
        self, module: nn.Module, rewrites: dict[str, bool], exclude: tuple[str, ...] = (), inner: Any = None
    ) -> None:
        """`exclude` has the paths, from `module`, of submodules whose ops stay in PyTorch."""
        self.module = module
        self.rewrites = rewrites
        self.exclude = exclude
        self.inner = inner
        self.first_call: Callable[..., Any] | None = None  # Makes that call in the region's place.
        self._traces = Traces(module, inner, rewrites, exclude)
        self._memory: Memory | None = None
        self._may_be_plain = True
        self._survey: Survey | None = None
        self._deferring = Patience()

    def __reduce__(self) -> tuple[Any, ...]:
        if isinstance(self.module, torch.fx.GraphModule):  # It is built anew from its code, and takes no forward.
            return type(None), ()
        # A copy belongs to the module's copy, and traces anew. Saved models name this class, so it must not move.
        is_kept = vars(self.module).get(_KEPT) is self
        return type(self).__base__, (self.module, self.rewrites, self.exclude, self.inner), is_kept or None

    def __setstate__(self, _is_kept: bool) -> None:
        """A wrapper that is a method is pickled as its name, and loads as what the half-built module has under it."""
        for name in (_KEPT, "forward"):
            vars(self.module).setdefault(name, self)

    def for_copy(self, module: nn.Module) -> Region:
        kind: Any = type(self).__base__
        return kind(module, self.rewrites, self.exclude)  # type: ignore[no-any-return]

    @property
    def __self__(self) -> nn.Module:
        return self.module

    @property
    def __func__(self) -> Callable[..., Any]:
        """Libraries wrap this and bind it again, so that a copy's forward is bound to the copy.

        Only then does the module get a second attribute, since guards compare each one at every call.
        """
        state = vars(self.module)
        if state.get("forward") is self and state.get(_KEPT) is not self:
            state[_KEPT] = self
            state["forward"] = state.pop("forward")  # It must be loaded last, for `__setstate__`.
        return _unbound(type(self.module).forward)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The module's own forward. `inspect.signature` finds it under this name."""
        return self.inner or MethodType(type(self.module).forward, self.module)

    def __getattr__(self, name: str) -> Any:
        # `torch.export` and others take every forward for a function.
        if name in ("__code__", "__name__", "__qualname__"):
            return getattr(self.__wrapped__, name)
        raise AttributeError(f"a fused forward has no {name}; torch.jit.script needs `spotweld.unfuse` first")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            from spotweld._fuse.dynamo import traced_forward

            return traced_forward(self.module, self.inner, self.rewrites, self.exclude, args, kwargs)
        return self._run(args, kwargs)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling():
            return self.plain(*args, **kwargs)
        if running := tape.active():
            return self._join(running, args, kwargs)
        if modes.thread.is_disabled:
            return self.plain(*args, **kwargs)
        if observer := active_observer.get():
            return observer.call(self, args, kwargs)
        if (first_call := self.first_call) and not (modes.is_intercepted() or modes.is_disabled()):
            self.first_call = None
            return first_call(self, args, kwargs)
        return self.start(args, kwargs)

    def plain(self, /, *args: Any, **kwargs: Any) -> Any:
        """The forward as it is written."""
        return calls.as_written(self.module, self.inner)(*args, **kwargs)

    def start(self, args: tuple[Any, ...], kwargs: dict[str, Any], observer: Any = None) -> Any:
        """A call that is not part of another's tape."""
        if modes.is_intercepted():
            reason = _INTERCEPTED
        elif _torch.has_node_hook(self.module):  # It expects the node of PyTorch's last op, which may be a child's.
            with modes.disabled():
                return self._as_written(args, kwargs, observer, NODE_HOOK)
        elif (found := self._traces.find(now := modes.current(), args, kwargs)) and found[0].interpreter:
            if observer:
                observer.traced(found[0].interpreter, found[1], args, kwargs)
            return found[0].interpreter.run(found[1], observer)
        elif not self._memory and modes.is_disabled():  # It was saved fused, or is a layer that fuses itself.
            reason = modes.DISABLED
        elif objection := own_objection(self.module) or self._surveyed().objection():
            reason = objection
            if observer and reason == FAST_PATH:  # Its way to watch ops is a mode too.
                observer.untraced(reason)
                observer = None
        elif self._deferring.may_try():
            memory = self._memory = self._memory or Memory(self.module, self.rewrites)
            made = memory.programs.made
            result = Tape(memory, now, self.exclude, observer).run(self.plain, args, kwargs)
            self._deferring.note(memory.programs.made == made)
            return result
        else:
            reason = CHANGING
        return self._as_written(args, kwargs, observer, reason)

    def _surveyed(self) -> Survey:
        if not (self._survey and self._survey.guard.holds()):
            self._survey = Survey(self.module)
        return self._survey

    def _as_written(self, args: tuple[Any, ...], kwargs: dict[str, Any], observer: Any, reason: str) -> Any:
        return observer.as_written(self.plain, args, kwargs, reason) if observer else self.plain(*args, **kwargs)

    def _join(self, running: Tape, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A plain forward is one step of the tape. Any other runs under it."""
        if not running.may_defer():
            with running.suspended():
                return self._run(args, kwargs)
        path = running.memory.path(self.module)
        if self._may_be_plain:
            with _torch.without_torch_function():
                found = self._traces.find(running.modes, args, kwargs, running.takes_sketches)
                trace, tensors, lists = found or (None, [], [])
                if trace and trace.step and tensors:
                    count = len(tensors) - trace.step.weights
                    result = running.defer(trace.step, path, tensors[:count], tensors[count:])
                    if type(result) is not Refusal:
                        return _after_changing(lists, *result) if lists else result
                    if trace.interpreter:
                        running.wait_for(tensors)
                        observer = active_observer.get()
                        with observer.inside(self) if observer else nullcontext():
                            return trace.interpreter.run(tensors, observer)
            self._may_be_plain = False  # Running it is always right, and cheaper than asking again.
        if own_objection(self.module):
            with running.suspended():
                return self._run(args, kwargs)
        outer, running.label = running.label, path
        try:
            return calls.as_written(self.module, self.inner)(*args, **kwargs)
        finally:
            running.label = outer


class LayerRegion(Region):
    """The one that a layer gives itself. It does not mean that `fuse` was called. Saved models name this class."""


def _after_changing(lists: list[Any], result: Any, changes: dict[int, tuple[Any, ...]]) -> Any:
    for index, items in changes.items():
        lists[index][:] = items
    return result


def region_of(module: nn.Module) -> Region | None:
    """Its forward, or the region behind the wrapper that is."""
    state = vars(module)
    if "forward" not in state:
        return None
    return next((x for x in (state["forward"], state.get(_KEPT)) if isinstance(x, Region)), None)


def is_patched(module: nn.Module) -> bool:
    """Whether its forward is someone else's. Taking a wrapper off may leave a method that is not."""
    forward = vars(module).get("forward")
    if isinstance(forward, MethodType) and forward.__self__ is module:
        return forward.__func__ not in (type(module).forward, _unbound(type(module).forward))
    return "forward" in vars(module) and not isinstance(forward, Region)


def set_region(module: nn.Module, region: Region | None) -> None:
    """Gives the module this region, or none. A wrapper around the old one stays, and calls the new one."""
    state = vars(module)
    old = region_of(module)
    successor = region or (old and old.inner)
    is_wrapped = old is not None and is_patched(module)
    if not is_wrapped:
        state.pop("forward", None)
        if successor:
            state["forward"] = successor
    if region is None and not (is_wrapped and successor):
        state.pop(_KEPT, None)
    # A wrapper also notes the forward that it will put back.
    for name in [name for name, value in state.items() if old and value is old]:
        state[name] = successor or MethodType(type(module).forward, module)


@functools.cache
def _unbound(plain: Callable[..., Any]) -> Callable[..., Any]:
    """It holds no module, since all copies of a model share the function that wraps it."""

    @functools.wraps(plain)
    def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        region = getattr(module, _KEPT, None)
        return plain(module, *args, **kwargs) if region is None else region(*args, **kwargs)

    # Whoever takes wrappers off follows `__wrapped__` to its end, which would take the region off too.
    del forward.__wrapped__
    vars(forward)["__signature__"] = inspect.signature(plain)
    return forward


_subclasses: weakref.WeakKeyDictionary[type, dict[type, type[Region]]] = weakref.WeakKeyDictionary()


def _subclass(kind: type[Region], module: type) -> type[Region]:
    """Dynamo limits the graphs of each code object, so each class of module gets its own, as it has unfused."""
    known = _subclasses.setdefault(module, {})
    if kind not in known:
        code = Region.__call__.__code__.replace(co_name=f"fused_{module.__name__}")
        known[kind] = type(kind.__name__, (kind,), {"__call__": FunctionType(code, globals())})
    return known[kind]
