"""The object that `fuse` puts in place of a module's forward."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from spotweld._fuse import calls, modes
from spotweld._fuse.interpreter import Interpreter
from spotweld._fuse.program import Refusal, is_constant
from spotweld._fuse.tracing.guard import Guard
from spotweld._fuse.tracing.sizes import Dependence
from spotweld._fuse.tracing.trace import FusedForward, Tracer

MAX_TRACES = 8
_RETRY_PERIOD = 64  # Of the calls that find no trace, once a region has given up on tracing each.
_KEPT = "_spotweld_region"  # The attribute in which a module keeps its region while a wrapper is its forward.

# Regions hand their calls to it, by its method `call`.
active_observer: ContextVar[Any] = ContextVar("active_observer", default=None)


class _Trace(NamedTuple):
    """It serves a call with the same key and sizes, for as long as its guard holds."""

    key: object  # The modes, the arguments' kinds, and the constants among them.
    guard: Guard
    outcome: Interpreter | str  # Or why the forward runs as it is written.
    dependence: Dependence
    sizes: list[object]

    def load(self, tensors: list[Tensor]) -> list[Any]:
        return tensors if isinstance(self.outcome, str) else self.outcome.load(tensors)


class Region(FusedForward):
    """Runs a module's forward as a traced program, or as it is written if that could make any difference."""

    __slots__ = ("_misses", "_traces", "_untraced", "exclude", "module", "rewrites")  # `wraps` copies a `__dict__`.

    def __new__(cls, module: nn.Module, *_: Any) -> Any:
        return super().__new__(_subclass(cls, type(module)))

    def __init__(self, module: nn.Module, rewrites: dict[str, bool], exclude: tuple[str, ...] = ()) -> None:
        """`exclude` has the paths, from `module`, of submodules whose ops stay in PyTorch."""
        self.module = module
        self.rewrites = rewrites
        self.exclude = exclude
        self._traces: tuple[_Trace, ...] = ()
        self._misses = 0  # Less the hits since, so that a rare hit among changing sizes does not restart the tracing.
        self._untraced = 0

    def __reduce__(self) -> tuple[Any, ...]:
        if isinstance(self.module, torch.fx.GraphModule):  # It is built anew from its code, and takes no forward.
            return type(None), ()
        # A copy belongs to the module's copy, and traces anew. Saved models name this class, so it must not move.
        is_kept = vars(self.module).get(_KEPT) is self
        return type(self).__base__, (self.module, self.rewrites, self.exclude), is_kept or None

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
        return MethodType(type(self.module).forward, self.module)

    def __getattr__(self, name: str) -> Any:
        # `torch.export` and others take every forward for a function.
        if name in ("__code__", "__name__", "__qualname__"):
            return getattr(self.__wrapped__, name)
        raise AttributeError(f"a fused forward has no {name}; torch.jit.script needs `spotweld.unfuse` first")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            from spotweld._fuse.dynamo import traced_forward

            return traced_forward(self.module, self.rewrites, self.exclude, args, kwargs)
        return self._run(args, kwargs)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling():
            return calls.plain_forward(self.module)(self.module, *args, **kwargs)
        if observer := active_observer.get():
            return observer.call(self, args, kwargs)
        outcome, values = self.prepare(args, kwargs)
        if isinstance(outcome, Interpreter):
            return outcome.run(values)
        return calls.plain_forward(self.module)(self.module, *args, **kwargs)

    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Interpreter | str, list[Any]]:
        """The interpreter for a call and its first registers, or the reason why there is none."""
        if modes.is_intercepted():
            return "a PyTorch transform, tracer or mode is active", []
        tensors: list[Tensor] = []
        key: list[object] = [modes.current(), *kwargs]
        for arg in (*args, *kwargs.values()):
            kind = type(arg)
            if (kind is Tensor or kind is nn.Parameter) and not arg.is_nested:
                tensors.append(arg)
                key.append((kind, *vars(arg)))
            elif is_constant(arg):
                key.append((kind, arg, repr(arg)))  # (1,) equals (1.0,), and 0.0 equals -0.0.
            else:
                return f"an argument is neither a plain tensor nor a constant ({kind.__name__})", []

        traces = self._traces
        for index, trace in enumerate(traces):
            if trace.key == key and trace.guard.holds():
                values = trace.load(tensors)
                if trace.dependence.measure(values) == trace.sizes:
                    if index:
                        self._traces = (trace, *traces[:index], *traces[index + 1 :])
                    if self._misses > 0:
                        self._misses -= 1
                    return trace.outcome, values

        if modes.is_disabled():  # A model that was saved fused, or a layer that fuses itself.
            return modes.DISABLED, []
        # Tracing at every call would cost more than fusion saves.
        self._misses = min(self._misses + 1, 2 * MAX_TRACES)
        if self._misses > MAX_TRACES:
            self._untraced += 1
            if self._untraced % _RETRY_PERIOD:
                return "its attributes, arguments or sizes change from call to call", []
        trace = self._trace(key, args, kwargs, tensors)
        self._traces = (trace, *traces[: MAX_TRACES - 1])
        return trace.outcome, trace.load(tensors)

    def _trace(self, key: object, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[Tensor]) -> _Trace:
        tracer = Tracer()
        outcome: Interpreter | str
        try:
            outcome = Interpreter(tracer.trace(self.module, args, kwargs).excluding(self.exclude), self.rewrites)
            dependence = tracer.recorder.dependence
        except Refusal as refusal:
            # A forward that raised may only have disliked this input's shape.
            outcome, dependence = str(refusal), Dependence("shape" if refusal.__cause__ else None)
        trace = _Trace(key, tracer.guard, outcome, dependence, [])
        return trace._replace(sizes=dependence.measure(trace.load(tensors)))


class LayerRegion(Region):
    """The one that a layer gives itself. It does not mean that `fuse` was called. Saved models name this class."""


def region_of(module: nn.Module) -> Region | None:
    """Its forward, or the region behind the wrapper that is."""
    state = vars(module)
    if "forward" not in state:
        return None
    return state["forward"] if isinstance(state["forward"], Region) else state.get(_KEPT)


def is_patched(module: nn.Module) -> bool:
    """Whether its forward is someone else's. Taking a wrapper off may leave a method that is not."""
    forward = vars(module).get("forward")
    if isinstance(forward, MethodType) and forward.__self__ is module:
        return forward.__func__ not in (type(module).forward, _unbound(type(module).forward))
    return "forward" in vars(module) and not isinstance(forward, Region)


def set_region(module: nn.Module, region: Region | None) -> None:
    """Gives the module this region, or none. A wrapper stays, and calls the new one."""
    state = vars(module)
    old = region_of(module)
    if not is_patched(module):
        state.pop("forward", None)
        if region:
            state["forward"] = region
    if region is None:
        state.pop(_KEPT, None)
    # A wrapper also notes the forward that it will put back.
    for name in [name for name, value in state.items() if old and value is old]:
        state[name] = region or MethodType(type(module).forward, module)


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
