"""Runs a module's forward once, on stand-ins for the modules, so that the model itself is never touched."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from spotweld import _torch
from spotweld._fuse import calls
from spotweld._fuse.primitives import norm
from spotweld._fuse.program import Program, Refusal, is_constant, join, map_leaves
from spotweld._fuse.tracing.guard import Guard
from spotweld._fuse.tracing.purity import Purity, changeable
from spotweld._fuse.tracing.recorder import Recorder
from spotweld._fuse.tracing.sealed import Sealed, Settings

_REBUILT = {_torch.BUFFERS, _torch.CHILDREN, _torch.PARAMETERS, "forward", *_torch.HOOKS}


class FusedForward:
    """The base of what `fuse` puts in place of a module's forward. A trace looks through it."""


class Tracer:
    """After `trace`, whether it succeeds or not, `guard` knows what the outcome depended on."""

    def __init__(self) -> None:
        self.guard = Guard()
        self.recorder = Recorder()
        self._purity = Purity(self.guard)
        self._holders: list[dict[str, Any]] = []
        self._names: list[str] = []
        self._stand_ins: dict[int, nn.Module] = {}

    def trace(self, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Program:
        """`args` and `kwargs` hold tensors and constants. If the forward raises, that is the refusal's cause."""
        args = [self._symbol(arg) if isinstance(arg, Tensor) else arg for arg in args]
        kwargs = {name: self._symbol(arg) if isinstance(arg, Tensor) else arg for name, arg in kwargs.items()}
        for hooks in _torch.GLOBAL_HOOKS:
            self.guard.watch_dict(hooks)
        forward = self._stand_in(module, "").forward
        before = self._state()
        try:
            with self.recorder, self._purity.enforced():
                result = forward(*args, **kwargs)
        except Exception as error:
            raise Refusal(f"tracing it raised {type(error).__name__}: {error}") from error
        if self._state() != before:
            raise Refusal("it changes a module's attributes")
        return self.recorder.program(result, self._holders, self._names)

    def _symbol(self, tensor: Tensor) -> Tensor:
        symbol = self.recorder.given(tensor)
        vars(symbol).update({name: Sealed(changeable(name, value)) for name, value in vars(tensor).items()})
        return symbol

    def _stand_in(self, module: nn.Module, path: str) -> nn.Module:
        if id(module) not in self._stand_ins:
            self.guard.watch_module(module)
            self._purity.add_class(type(module))
            twin = self._stand_ins[id(module)] = object.__new__(type(module))
            state, children = vars(twin), _torch.children(module)
            state.update(self._attributes(vars(module), path), **{name: {} for name in _torch.HOOKS})
            for holder in (_torch.PARAMETERS, _torch.BUFFERS):
                state[holder] = self._attributes(vars(module)[holder], path)
            state[_torch.CHILDREN] = {name: self._child(child, join(path, name)) for name, child in children.items()}
            state["forward"] = functools.partial(self._call, module, twin, path)
        return self._stand_ins[id(module)]

    def _child(self, module: nn.Module | None, path: str) -> object:
        if module is None:
            return None
        state = vars(module)
        if any(_torch.GLOBAL_HOOKS) or any(state.get(name) for name in _torch.HOOKS):
            reason = "has a hook"
        elif isinstance(module, torch.jit.ScriptModule) or state.get(_torch.COMPILED_CALL) is not None:
            reason = "is compiled"
        elif "forward" in state and not isinstance(state["forward"], FusedForward):
            reason = "has a forward that is not its class's"
        else:
            return self._stand_in(module, path)
        self.guard.watch_module(module)
        return Sealed(f"its submodule {path} {reason}")

    def _attributes(self, holder: dict[str, Any], path: str) -> dict[str, Any]:
        copies: dict[str, Any] = {}
        for name, value in holder.items():
            if type(value) in (Tensor, nn.Parameter):
                self._holders.append(holder)
                self._names.append(name)
                copies[name] = self._symbol(value)
            elif name in _REBUILT:
                continue
            elif _holds_settings(value):
                watch = functools.partial(self.guard.watch_name, holder, name)
                copies[name] = Settings(value, join(path, name), self.guard, self._purity, watch).stand_in()
            else:
                copies[name] = map_leaves(functools.partial(self._attribute, join(path, name)), value)
        return copies

    def _attribute(self, name: str, value: object) -> object:
        if is_constant(value):
            return value
        if not isinstance(value, (FunctionType, BuiltinFunctionType)):
            return Sealed(changeable(name, value))
        objection = self._purity.objection(value, name)
        return Sealed(objection) if objection else value

    def _state(self) -> list[Any]:
        """Changes if the traced code appends to a stand-in's list, say."""
        return [map_leaves(id, vars(twin)) for twin in self._stand_ins.values()]

    def _call(self, module: nn.Module, twin: nn.Module, path: str, /, *args: Any, **kwargs: Any) -> Any:
        recorder = self.recorder
        outer, recorder.label = recorder.label, path
        self._purity.admit_forward(type(module))
        if (layer := calls.norm_layer(module)) is not None and len(args) == 1 and not kwargs:
            state = [getattr(twin, name, None) for name in norm.STATE]
            result = recorder.record(layer, type(module).__name__, (module, *args, *state), {})
        else:
            result = type(module).forward(twin, *args, **kwargs)
        recorder.label = outer
        return result


def _holds_settings(value: object) -> bool:
    """Whether it is an object with attributes of its own, and no container, function or constant."""
    return bool(type(value).__dictoffset__) and not (
        type(value) is OrderedDict or callable(value) or is_constant(value)
    )
