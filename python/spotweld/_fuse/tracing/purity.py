"""Makes sure that traced code depends on nothing but what the guard watches, and changes nothing.

A trace runs once, so it would freeze a global flag, a random number or a counter, and drop a `print`. Each function is
therefore vetted as the trace enters it, before its first line runs.
"""

from __future__ import annotations

import dis
import functools
import gc
import sys
import warnings
from collections import namedtuple
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from torch.autograd import Function

from spotweld._fuse.program import Refusal, is_constant
from spotweld._fuse.tracing import containers
from spotweld._fuse.tracing.guard import Guard

_PURE_BUILTINS = {"abs", "all", "any", "callable", "divmod", "getattr", "hasattr", "isinstance", "issubclass", "iter"}
_PURE_BUILTINS |= {"len", "max", "min", "next", "pow", "repr", "round", "sorted", "sum"}
_PURE_PACKAGES = {"_functools", "_operator", "collections", "itertools", "math", "operator", "torch", "typing"}
_WRITES = {"DELETE_ATTR", "DELETE_GLOBAL", "IMPORT_NAME", "STORE_ATTR", "STORE_GLOBAL"}

# The rest of PyTorch's Python does more than call ops: `no_grad`, `autocast`, `checkpoint`, `Function.apply` ...
_TRUSTED_MODULES = (
    "abc",
    "contextlib",
    "spotweld",
    "torch._dynamo.mutation_guard",  # Once imported, this and the next run whenever a `Sequential` is sliced.
    "torch._dynamo.utils",
    "torch._jit_internal",
    "torch._tensor",
    "torch._VF",
    "torch.functional",
    "torch.nn.functional",
    "torch.nn.modules",
    "torch.nn.parameter",
    "torch.overrides",
)
_TRUSTED_FUNCTIONS = {"_assert", "is_compiling", "is_scripting", "is_tensor", "is_tracing"}

_TUPLE_FIELD = type(vars(namedtuple("Record", "field"))["field"])

# PyTorch's settings are C functions that no mode sees. Each trace belongs to one state of the known ones.
_SETTINGS = ("_", "get_", "is_", "set_")
_KNOWN_SETTINGS = {"get_autocast_dtype", "is_autocast_enabled", "is_grad_enabled"}
_KNOWN_SETTINGS |= {"_log_api_usage_once"}  # torchvision's ops call it, and the trace is that one time.


def _package(name: str | None) -> str:
    return (name or "").partition(".")[0]


@functools.cache
def _is_trusted(module: str) -> bool:
    return any(module == name or module.startswith(f"{name}.") for name in _TRUSTED_MODULES)


@functools.lru_cache(maxsize=1024)
def _scan(code: CodeType) -> tuple[frozenset[str], bool]:
    """The globals that `code` loads, and whether it writes outside its frame."""
    steps = list(dis.get_instructions(code))
    writes = any(s.opname in _WRITES or (s.opname == "STORE_DEREF" and s.argval in code.co_freevars) for s in steps)
    return frozenset(step.argval for step in steps if step.opname == "LOAD_GLOBAL"), writes


def _attributes(code: CodeType) -> tuple[str, ...]:
    """Every name that `code` may look up on an object. Its strings count, because of `getattr`."""
    return (*code.co_names, *(text for text in code.co_consts if isinstance(text, str) and text.isidentifier()))


def _own_bases(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if _package(base.__module__) not in {"builtins", *_PURE_PACKAGES}]


def changeable(name: str, value: object) -> str:
    return f"it uses `{name}` ({type(value).__name__}), which may change between calls"


class Purity:
    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._classes: list[type] = []
        self._vetted: set[tuple[int, object]] = set()
        self._unvetted: FrameType | None = None  # Nothing is vetted until this frame returns.

    def add_class(self, kind: type) -> None:
        """Tells of a module's class, whose attributes any traced function may read."""
        for base in _own_bases(kind):
            if base not in self._classes:
                self._classes.append(base)
                self._guard.watch_keys(vars(base))

    @contextmanager
    def enforced(self) -> Iterator[None]:
        # A collection would run strangers' finalizers in the middle of the trace.
        profiler, collects = sys.getprofile(), gc.isenabled()
        gc.disable()
        sys.setprofile(self._on_event)
        try:
            yield
        finally:
            sys.setprofile(profiler if callable(profiler) else None)
            if collects:
                gc.enable()

    @contextmanager
    def suspended(self) -> Iterator[None]:
        vetting = sys.getprofile()
        sys.setprofile(None)
        try:
            yield
        finally:
            sys.setprofile(vetting)

    def admit(self, value: object, name: str, attributes: tuple[str, ...] = ()) -> None:
        """Refuses a value that could change unseen. Of a class or a Python module, only `attributes` are read."""
        if isinstance(value, (staticmethod, classmethod)):
            self.admit(value.__func__, name)
        elif isinstance(value, property):
            self.admit(value.fget, name)
        elif isinstance(value, FunctionType):
            self._admit_function(value)
        elif isinstance(value, BuiltinFunctionType):
            pure = value.__module__ == "builtins" and value.__name__ in _PURE_BUILTINS
            pure |= value is warnings.warn  # Many forwards have one that they never reach. A call is still refused.
            if not pure and _package(value.__module__) not in _PURE_PACKAGES:
                raise Refusal(f"it calls `{name}`")
        elif isinstance(value, ModuleType):
            if _package(value.__name__) not in _PURE_PACKAGES:
                self._admit_names(vars(value), id(value), attributes)
        elif isinstance(value, type):
            if issubclass(value, Function):
                raise Refusal(f"it uses `{name}`, which has a backward of its own")
            for base in _own_bases(value):
                self._admit_names(vars(base), id(base), attributes)
        elif not (is_constant(value) or type(value) is _TUPLE_FIELD):
            raise Refusal(changeable(name, value))

    def objection(self, value: object, name: str) -> str | None:
        """Like `admit`, for a value that the trace may never use."""
        vetted = set(self._vetted)
        try:
            self.admit(value, name)
        except (Refusal, ValueError) as refusal:  # The second is for a closure's cell that is still empty.
            self._vetted = vetted
            return str(refusal)
        return None

    def admit_inherited(self, kind: type, name: str) -> None:
        owner = next(base for base in kind.__mro__ if name in vars(base))
        self._admit_names(vars(owner), id(owner), (name,))

    def admit_forward(self, kind: type) -> None:
        self.admit_inherited(kind, "forward")
        self.admit(kind, kind.__name__, ("__call__",))

    def _admit_function(self, function: FunctionType) -> None:
        if self._is_new(id(function), None) and _package(function.__globals__.get("__name__")) != "torch":
            code = function.__code__
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
                self._guard.watch_attribute(cell, "cell_contents", cell.cell_contents)
                self.admit(cell.cell_contents, name, _attributes(code))
            for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
                self.admit(default, f"a default of {code.co_name}")

    def _admit_names(self, space: Mapping[str, Any], owner: int, names: tuple[str, ...]) -> None:
        for name in names:
            if name in space and self._is_new(owner, (name, names)):
                if self._is_new(owner, name):
                    self._guard.watch_name(space, name)
                self.admit(space[name], name, names)

    def _is_new(self, owner: int, detail: object) -> bool:
        size = len(self._vetted)
        self._vetted.add((owner, detail))
        return len(self._vetted) > size

    def _on_event(self, frame: FrameType, event: str, callee: Any) -> None:
        if self._unvetted:
            if event == "return" and frame is self._unvetted:
                self._unvetted = None
            return
        module = frame.f_globals.get("__name__", "")
        if event not in ("call", "c_call") or _is_trusted(module):
            return
        if _package(module) == "torch":
            if frame.f_code.co_name == "__instancecheck__":  # That of a process group imports other modules.
                self._unvetted = frame
            elif frame.f_code.co_name not in _TRUSTED_FUNCTIONS:
                raise Refusal(f"it calls {module}.{frame.f_code.co_name}")
        elif event == "c_call":
            name = callee.__name__
            if callee is warnings.warn:
                raise Refusal("it warns")
            if _package(callee.__module__) == "torch" and name.startswith(_SETTINGS) and name not in _KNOWN_SETTINGS:
                raise Refusal(f"it calls torch.{name}")
        elif containers.is_plumbing(frame):
            self._unvetted = frame
        elif self._is_new(id(frame.f_code), None):
            self._vet(frame)

    def _vet(self, frame: FrameType) -> None:
        loads, writes = _scan(frame.f_code)
        if writes:
            raise Refusal(f"`{frame.f_code.co_name}` sets an attribute or a global, or imports")
        attributes, space = _attributes(frame.f_code), frame.f_globals
        for name in loads:
            if name in space and self._is_new(id(space), name):
                self._guard.watch_name(space, name)
            self.admit(space.get(name, frame.f_builtins.get(name)), name, attributes)
        for kind in self._classes:
            self._admit_names(vars(kind), id(kind), attributes)
