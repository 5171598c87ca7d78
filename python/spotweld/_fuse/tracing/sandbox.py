"""Runs a forward so that it can read nothing that the guard does not watch, and can change nothing.

Its code gets constants, symbols for tensors, copies of lists and dictionaries, and a `Proxy` for all else, its own
functions and globals included. A proxy does only what is written here, and refuses the rest. So does PyTorch's own
Python, such as that of `nn.Sequential`: none is trusted.
"""

from __future__ import annotations

import builtins
import functools
import inspect
import itertools
import operator
import sys
from abc import ABCMeta
from collections import OrderedDict, namedtuple
from collections.abc import Callable, Mapping, Sequence
from types import (
    CellType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import torch
from torch import Tensor, nn, overrides

from spotweld import _torch
from spotweld._fuse import calibration, calls
from spotweld._fuse.primitives import norm
from spotweld._fuse.program import Program, Refusal, is_constant, join, map_leaves
from spotweld._fuse.tracing.guard import ABSENT, Guard
from spotweld._fuse.tracing.proxy import Globals, Proxy, state_of, unwrap
from spotweld._fuse.tracing.recorder import Foresight, Recorder, Symbol, is_recording
from spotweld._fuse.tracing.rules import PURE_IDS, contents, objection_to, require_new, require_ready_weights
from spotweld._fuse.tracing.signatures import signature

_USUAL_LOOKUPS = [kind.__getattribute__ for kind in (object, tuple, FunctionType, ModuleType, SimpleNamespace)]
_FIELDS = (MemberDescriptorType, type(vars(namedtuple("Pair", "first"))["first"]))
_USUAL_METACLASSES = (type, ABCMeta, type(Tensor), type(nn.Parameter), type(torch.distributed.ProcessGroup))
_SETTINGS = ("training", "eps", "momentum", "track_running_stats")


class FusedForward:
    """The base of what `fuse` puts in place of a module's forward. A trace looks through it."""

    inner: Callable[..., Any] | None  # The forward that the module had, if that was not its class's.


class Sandbox:
    """After `trace`, whether it succeeds or not, `guard` knows what the outcome depended on."""

    def __init__(self, foresight: Foresight | None = None) -> None:
        self.guard = Guard()
        self.recorder = Recorder(self._tensor_attribute, foresight)
        self._lists: list[tuple[list[Any], list[object]]] = []  # Among the arguments.
        self._arguments = 0  # The tensors among them.
        self._admitted: dict[object, tuple[object, Any]] = {}  # It keeps the originals, so that no id is used twice.
        self._copies: list[tuple[Any, list[object]]] = []
        self._functions: dict[FunctionType, FunctionType] = {}
        self._substitutes: dict[int, Callable[..., Any]] = {
            id(callable): lambda value: type(value) is not Symbol and callable(unwrap(value)),
            id(inspect.signature): lambda function: signature(self.guard, unwrap(function)),
            id(isinstance): self._isinstance,
            id(type): self._type,
            id(super): self._super,
            id(is_recording): lambda: True,
            id(overrides.handle_torch_function): lambda op, _, /, *args, **kwargs: self._op(unwrap(op), args, kwargs),
            id(overrides.has_torch_function): lambda _: True,
            id(overrides.has_torch_function_unary): lambda _: True,
            id(overrides.has_torch_function_variadic): lambda *_: True,
            id(_torch.check): lambda condition, message: _torch.check(bool(condition), message),
        }

    def trace(self, module: nn.Module, forward: object, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Program:
        """The arguments come from `argument`. If the forward raises, that is the refusal's cause.

        If there are lists among them, the result is paired with the new items of those that changed, by their numbers.
        """
        try:
            self._admit(module, "")
            result = self._forward(module, "", forward, tuple(args), dict(kwargs))
        except Exception as error:
            raise Refusal(f"tracing it raised {type(error).__name__}: {error}") from error
        if any(itertools.starmap(_has_changed, self._copies)):
            raise Refusal("it changes a list, a set or a dictionary that outlives the call")
        if self._lists:
            result = result, {i: tuple(now) for i, (now, before) in enumerate(self._lists) if _has_changed(now, before)}
        require_new(result, {id(copy) for copy, _ in self._copies + self._lists})
        program = self.recorder.program(result)
        require_ready_weights(program, range(self._arguments, self._arguments + len(self.guard.names)))
        return program

    # Values.

    def argument(self, value: Any, class_of: Callable[[Any], type]) -> Any:
        """What stands in for a constant, a tensor, or a tuple or list of such."""
        if is_constant(value):
            return value
        if type(value) is tuple:
            return tuple([self.argument(item, class_of) for item in value])
        if type(value) is list:
            copy, before = pair = list[Any](), list[object]()
            self._lists.append(pair)
            copy[:] = before[:] = [self.argument(item, class_of) for item in value]
            return copy
        self._arguments += 1
        return self.recorder.given(value, class_of(value))

    def _admit(self, value: Any, path: str = "") -> Any:
        if is_constant(value) or id(value) in PURE_IDS or type(value) is operator.attrgetter:
            return value
        if id(value) not in self._admitted:
            if issubclass(type(value), _torch.TensorBase):
                raise Refusal("it uses a tensor that no module holds")
            self._admitted[id(value)] = value, self._stand_in(value, path)
        return self._admitted[id(value)][1]

    def _stand_in(self, value: Any, path: str) -> Any:
        kind, guard = type(value), self.guard
        copy: Any
        if kind is tuple:
            return tuple(self._item(value, index, path) for index in range(len(value)))
        if kind is list:
            copy = [self._item(value, index, path) for index in range(guard.length(value))]
        elif kind in (dict, OrderedDict, set) and all(type(key) in (str, int) for key in guard.keys(value)):
            copy = kind(value if kind is set else [(key, self._item(value, key, path)) for key in value])
        else:
            return Proxy(self, value, path)
        self._copies.append((copy, contents(copy)))
        return copy

    def _item(self, holder: Any, name: Any, path: str) -> Any:
        value: Any = dict.get(holder, name) if isinstance(holder, dict) else holder[name]
        if type(value) not in calls.PLAIN:
            if issubclass(type(value), _torch.TensorBase):  # The guard must not keep it alive.
                self.guard.class_of_item(holder, name)
                raise Refusal(f"`{name}` is not a plain tensor")
            value, path = self.guard.item(holder, name), path if name == _torch.CHILDREN else join(path, str(name))
            return value if value is ABSENT else self._admit(value, path)
        if (id(holder), name) not in self._admitted:
            self.guard.tensor(holder, name)
            self._admitted[id(holder), name] = holder, self.recorder.given(value, type(value))
        return self._admitted[id(holder), name][1]

    def _global(self, space: dict[str, Any], name: str) -> Any:
        value = self.guard.item(space, name)
        if value is ABSENT and (value := self.guard.item(vars(builtins), name)) is ABSENT:
            raise NameError(name)
        return self._admit(value)

    # Attributes, in Python's order.

    def _inherited(self, classes: Sequence[type], name: str) -> Any:
        for kind in classes:
            value = ABSENT if kind is object and name not in vars(object) else self.guard.member(kind, name)
            if value is not ABSENT:
                return value
        return ABSENT

    def attribute(self, target: Any, name: str, path: str) -> Any:
        if type(target) is super:
            classes = target.__self_class__.__mro__  # type: ignore[attr-defined]
            found = self._inherited(classes[classes.index(target.__thisclass__) + 1 :], name)  # type: ignore[attr-defined]
            return self._bind(found, name, target.__self__, target.__self_class__, path)  # type: ignore[attr-defined]
        kind = self.guard.class_of(target)
        if name == "__class__":
            return self._admit(kind)
        if issubclass(kind, type):
            found = self._inherited(target.__mro__, name)
            if found is not ABSENT and self._inherited(kind.__mro__, name) is ABSENT:
                return self._bind(found, name, None, target, path)
        elif self._inherited(kind.__mro__, "__getattribute__") in _USUAL_LOOKUPS:
            return self._usual_attribute(target, kind, name, path)
        raise Refusal(f"it reads `{name}` of a {kind.__name__}")

    def _usual_attribute(self, target: Any, kind: type, name: str, path: str) -> Any:
        found, space = self._inherited(kind.__mro__, name), getattr(target, "__dict__", {})
        if not hasattr(type(found), "__set__") and (value := self._item(space, name, path)) is not ABSENT:
            return value
        if found is not ABSENT:
            return self._bind(found, name, target, kind, path)
        fallback = self._inherited(kind.__mro__, "__getattr__")
        if fallback is _torch.MODULE_GETATTR:  # Running it would copy, and so watch, all three dictionaries.
            for holder in (_torch.PARAMETERS, _torch.BUFFERS, _torch.CHILDREN):
                if (value := self._item(self.guard.item(space, holder), name, path)) is not ABSENT:
                    return value
        elif fallback is not ABSENT or "__getattr__" in space:
            raise Refusal(f"it reads `{name}`, which a {kind.__name__} computes")
        raise AttributeError(name)

    def _bind(self, found: Any, name: str, target: object, kind: type, path: str) -> Any:
        """An attribute of a class, as `target` has it, or as the class itself does."""
        form = type(found)
        if form in (FunctionType, staticmethod, classmethod):
            return self._admit(found.__get__(target, kind), path)
        if found is not ABSENT and (not hasattr(form, "__get__") or (target is None and kind is Tensor)):
            return self._admit(found)
        if target is not None and form is property:
            return self._admit(found.fget)(self._admit(target))
        if target is not None and form in _FIELDS and (value := self.guard.attribute(target, name)) is not ABSENT:
            return self._admit(value)
        raise Refusal(f"it reads `{name}` of a {kind.__name__}")

    def special(self, proxy: Proxy, name: str, args: tuple[Any, ...]) -> Any:
        """A method that Python's syntax calls."""
        _, target, path = state_of(proxy)
        kind = self.guard.class_of(target)
        found = self._inherited(kind.__mro__, name)
        if name == "__bool__" and found is ABSENT:
            return self._inherited(kind.__mro__, "__len__") is ABSENT or len(proxy) > 0
        if found is object.__ne__:
            return not (proxy == args[0])  # noqa: SIM201
        if found in (object.__eq__, object.__hash__):
            return found(proxy, *args)
        return self._bind(found, name, target, kind, path)(*args)

    def _tensor_attribute(self, symbol: Symbol, name: str) -> Any:
        found = self._inherited(Tensor.__mro__, name)
        if name in ("ndim", "shape") and calls.is_pytorchs(found):
            return self.recorder.call(found.__get__, (symbol,), {})
        if name in ("dtype", "device") and calls.is_pytorchs(found):
            return self.recorder.attribute(symbol, name)
        if not callable(found) or name == "__class__":
            raise Refusal(f"it reads a tensor's `{name}`")
        if name in calls.OPERATORS and calls.is_pytorchs(found):
            return functools.partial(self._operator, name, symbol)
        return functools.partial(self._admit(found), symbol)

    # Calls.

    def call(self, target: Any, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        kind = type(target)
        if substitute := self._substitutes.get(id(target)):
            return substitute(*args, **kwargs)
        if kind is FunctionType and target not in calls.SPLITS:  # The method `split` has a `try`.
            # torchvision's ops count their uses, once each.
            return None if target.__name__ == _torch.LOG_USAGE else self._function(target)(*args, **kwargs)
        if kind is MethodType:
            return self._admit(target.__func__)(self._admit(target.__self__, path), *args, **kwargs)
        if kind is functools.partial:
            keywords = self._admit(target.keywords) | kwargs
            return self._admit(target.func)(*self._admit(target.args), *args, **keywords)
        if issubclass(kind, FusedForward):
            return self._forward(target.__self__, path, target.inner, args, kwargs)
        if target is nn.Sequential or target is nn.ModuleList:  # A slice of one makes another.
            return self._admit(target(*map_leaves(unwrap, args), **map_leaves(unwrap, kwargs)))
        if calls.is_pytorchs(target):
            return self._op(target, args, kwargs)
        method = self._inherited(self.guard.class_of(target).__mro__, "__call__")
        if method is _torch.MODULE_CALL:
            return self._module(target, path, args, kwargs)
        if type(method) is not FunctionType:
            raise Refusal(f"it calls `{getattr(target, '__name__', kind.__name__)}`")
        return self._admit(method)(self._admit(target), *args, **kwargs)

    def _function(self, function: FunctionType) -> FunctionType:
        if function not in self._functions:
            watch = functools.partial(self.guard.attribute, function)
            code = watch("__code__")
            if objection := objection_to(code, frozenset(code.co_freevars)):
                raise Refusal(f"`{code.co_name}` {objection}")
            cells = [self.guard.attribute(cell, "cell_contents") for cell in function.__closure__ or ()]
            space = Globals(functools.partial(self._global, function.__globals__))
            closure = tuple(CellType(self._admit(value)) for value in cells)
            twin = FunctionType(code, space, None, self._admit(watch("__defaults__")), closure)
            twin.__kwdefaults__ = self._admit(watch("__kwdefaults__"))
            self._functions[function] = twin
        return self._functions[function]

    def _op(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._require_unpatched(function)
        return self.recorder.call(function, args, kwargs)

    def _operator(self, name: str, *args: Any) -> Any:
        if name in ("__eq__", "__ne__") and calls.is_marker(args[1]):
            return NotImplemented
        return self._op(calls.OPERATORS[name], args, {})

    def _require_unpatched(self, function: Any) -> None:
        inner = [calls.is_original(self.guard.item(space, name), name) for space, name in calls.callees(function)]
        if not (calls.is_pytorchs(function) and all(inner)):
            raise Refusal("a function of PyTorch's is patched")

    def _module(self, module: nn.Module, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        state, guard = vars(module), self.guard
        if any(guard.is_set(state, name) for name in (*_torch.HOOKS, _torch.COMPILED_CALL)):
            raise Refusal(f"its submodule {path} has a hook, or is compiled")
        if any(guard.is_set(vars(nn.modules.module), name) for name in _torch.GLOBAL_HOOKS):
            raise Refusal("all modules have a hook")
        if self._inherited(type(module).__mro__, _torch.CALL_IMPL.__name__) is not _torch.CALL_IMPL:
            raise Refusal(f"its submodule {path} is called in a way of its own")
        forward = guard.item(state, "forward")
        if isinstance(forward, FusedForward) and forward.__self__ is module:  # type: ignore[attr-defined]
            forward = forward.inner
        return self._forward(module, path, None if forward is ABSENT else forward, args, kwargs)

    def _forward(self, module: Any, path: str, forward: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`forward` is None for that of the module's class."""
        recorder, kind = self.recorder, self.guard.class_of(module)
        outer = recorder.label, recorder.calibration
        recorder.label, recorder.calibration = path, self._calibration(module)
        if forward is not None:
            result = self._admit(forward, path)(*args, **kwargs)
        elif (method := self._inherited(kind.__mro__, "forward")) and (layer := calls.norm_layer(module)):
            result = self._norm(layer, self._admit(module), *args, **kwargs)
        else:
            result = self._bind(method, "forward", module, kind, path)(*args, **kwargs)
        recorder.label, recorder.calibration = outer
        return result

    def _calibration(self, module: nn.Module) -> calibration.Calibration | None:
        if not isinstance(module, calibration.LAYERS):
            return None
        stored = self.guard.item(vars(module), calibration.ATTRIBUTE)
        return None if stored is ABSENT else calibration.in_effect(stored, self.guard.item(vars(module), "training"))

    def _norm(self, layer: Callable[..., Any], module: Any, x: Symbol, /) -> Symbol:
        """One op, which holds the settings that the layer has now."""
        self._require_unpatched(layer)
        names = (*_SETTINGS, "process_group") if layer is calls.sync_norm_layer else _SETTINGS
        settings = {name: getattr(module, name, None) for name in names}
        if not is_constant(tuple(settings.values())):
            raise Refusal("a norm's settings are not constants")
        kind = type(unwrap(module))
        frozen = object.__new__(kind)
        vars(frozen).update(settings)
        state = [getattr(module, name, None) for name in norm.STATE]
        return self.recorder.record(layer, kind.__name__, (frozen, x, *state), {})

    def _class_of(self, value: Any) -> type:
        if type(value) is Symbol:
            return self.recorder.class_of(value)
        return self.guard.class_of(unwrap(value)) if type(value) is Proxy else type(value)

    def _isinstance(self, value: object, classes: Any) -> bool:
        if type(classes) is tuple:
            return any(self._isinstance(value, each) for each in classes)
        kind, wanted = self._class_of(value), unwrap(classes)
        disguised = type(value) is Proxy and unwrap(value).__class__ is not kind
        if type(wanted) not in _USUAL_METACLASSES or disguised:
            raise Refusal("it asks about a class that computes the answer")
        return issubclass(kind, wanted)

    def _type(self, value: object) -> object:
        return self._admit(self._class_of(value))

    def _super(self, *args: Any) -> Any:
        if not args:
            frame = sys._getframe()
            while frame.f_back and type(frame.f_globals) is not Globals:
                frame = frame.f_back
            args = frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]
        return self._admit(super(*map(unwrap, args)), state_of(args[1])[2])


def _has_changed(items: Any, before: list[object]) -> bool:
    return list(map(id, contents(items))) != list(map(id, before))
