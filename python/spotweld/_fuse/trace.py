"""Records a module's forward as a program. It runs on stand-ins, so the model itself is never touched."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from types import BuiltinFunctionType, FunctionType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from spotweld._fuse import calls
from spotweld._fuse.guard import Guard
from spotweld._fuse.program import Op, Program, Refusal, Register, evaluate, is_constant, map_leaves
from spotweld._fuse.purity import Purity

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GLOBAL_HOOKS = [getattr(nn.modules.module, f"_global{name}") for name in _HOOKS]
_EMPTY = torch.empty(0, device="meta")


class Forward:
    """The base of what `fuse` puts in place of a module's forward. A trace looks through it."""


def _sealed(reason: str) -> Any:
    """Takes the place of something that a trace must not use."""

    def refuse(*_args: object, **_kwargs: object) -> NoReturn:
        raise Refusal(reason)

    uses = ("bool", "call", "contains", "eq", "format", "getattribute", "getitem", "hash", "iter", "len", "repr")
    return type("Sealed", (), {f"__{use}__": refuse for use in uses})()


class Tracer(TorchFunctionMode):
    """Each tensor in the trace is an empty placeholder, and each PyTorch call on one arrives in this mode."""

    def __init__(self, guard: Guard) -> None:
        super().__init__()
        self.read_shapes = False
        self._guard = guard
        self._purity = Purity(guard)
        self._symbols: list[Tensor] = []
        self._registers: dict[int, Register] = {}
        self._given: list[Tensor] = []
        self._holders: list[dict[str, Any]] = []
        self._names: list[str] = []
        self._ops: list[Op] = []
        self._stand_ins: dict[int, nn.Module] = {}
        self._label = ""
        self._metas: list[Any] = []
        self._evaluated = 0

    def trace(self, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Program:
        """`args` and `kwargs` hold tensors and constants."""
        args = [self._input(arg) if isinstance(arg, Tensor) else arg for arg in args]
        kwargs = {name: self._input(arg) if isinstance(arg, Tensor) else arg for name, arg in kwargs.items()}
        for hooks in _GLOBAL_HOOKS:
            self._guard.watch_dict(hooks)
        forward = self._stand_in(module, "").forward
        before = self._state()
        try:
            with self, self._purity.enforced():
                result = forward(*args, **kwargs)
        except Exception as error:
            raise Refusal(f"tracing it raised {type(error).__name__}: {error}") from None
        if self._state() != before:
            raise Refusal("it changes a module's attributes")
        return self._program(result)

    @property
    def given(self) -> list[Tensor]:
        """The real tensors behind the first registers."""
        return self._given

    def _program(self, result: Any) -> Program:
        returned: list[int] = []
        template = self._template(result, returned)
        last_use = [0] * len(self._symbols)
        for position, op in enumerate(self._ops):
            for index in (*op.reads, op.writes):
                last_use[index] = position
        for index in returned:
            last_use[index] = len(self._ops)
        return Program(self._holders, self._names, self._ops, template, frozenset(returned), last_use)

    # Stand-ins

    def _symbol(self) -> Tensor:
        symbol = _EMPTY.detach()
        self._registers[id(symbol)] = Register(len(self._symbols))
        self._symbols.append(symbol)
        return symbol

    def _input(self, tensor: Tensor) -> Tensor:
        self._given.append(tensor)
        symbol = self._symbol()
        if type(tensor) is nn.Parameter:
            symbol.__class__ = nn.Parameter
        return symbol

    def _stand_in(self, module: nn.Module, path: str) -> nn.Module:
        if id(module) not in self._stand_ins:
            self._guard.watch_module(module)
            twin = self._stand_ins[id(module)] = object.__new__(type(module))
            state = vars(twin)
            state.update(self._attributes(vars(module), path))
            state["_parameters"] = self._attributes(module._parameters, path)
            state["_buffers"] = self._attributes(module._buffers, path)
            state["_modules"] = {
                name: self._child(c, f"{path}.{name}".lstrip(".")) for name, c in module._modules.items()
            }
            state["forward"] = functools.partial(self._call, module, twin, path)
        return self._stand_ins[id(module)]

    def _child(self, module: nn.Module | None, path: str) -> nn.Module | None:
        if module is None:
            return None
        state = vars(module)
        if any(_GLOBAL_HOOKS) or any(state.get(name) for name in _HOOKS):
            reason = "has a hook"
        elif "forward" in state and not isinstance(state["forward"], Forward):
            reason = "has a forward that is not its class's"
        elif isinstance(module, torch.jit.ScriptModule) or module._compiled_call_impl is not None:
            reason = "is compiled"
        else:
            return self._stand_in(module, path)
        self._guard.watch_module(module)
        return _sealed(f"its submodule {path} {reason}")  # type: ignore[no-any-return]

    def _attributes(self, holder: dict[str, Any], path: str) -> dict[str, Any]:
        copies: dict[str, Any] = {}
        for name, value in holder.items():
            if type(value) in (Tensor, nn.Parameter):
                self._holders.append(holder)
                self._names.append(name)
                copies[name] = self._input(value)
            elif name in _HOOKS:
                copies[name] = {}
            elif name not in ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set", "forward"):
                copies[name] = map_leaves(functools.partial(self._attribute, path, name), value)
        return copies

    def _attribute(self, path: str, name: str, value: object) -> object:
        if is_constant(value):
            return value
        name = f"{path}.{name}".lstrip(".")
        try:
            if isinstance(value, (FunctionType, BuiltinFunctionType)):
                self._purity.admit(value, name)
                return value
        except Refusal as refusal:
            return _sealed(str(refusal))
        return _sealed(f"it uses `{name}`, a {type(value).__name__} that may change between calls")

    def _state(self) -> list[Any]:
        """Changes if the traced code appends to a stand-in's list, say."""
        return [map_leaves(id, vars(twin)) for twin in self._stand_ins.values()]

    # Recording

    def _call(self, module: nn.Module, twin: nn.Module, path: str, /, *args: Any, **kwargs: Any) -> Any:
        outer, self._label = self._label, path
        self._purity.admit_forward(type(module))
        if (layer := calls.norm_layer(module)) is not None and len(args) == 1 and not kwargs:
            state = [getattr(twin, name, None) for name in calls.NORM_STATE]
            result = self._record(layer, type(module).__name__, (module, args[0], *state), {})
        else:
            result = type(module).forward(twin, *args, **kwargs)
        self._label = outer
        return result

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        vetting = sys.getprofile()
        sys.setprofile(None)
        try:
            name, kwargs = calls.name(func), kwargs or {}
            if name in calls.SHAPE_QUERIES:
                return func(self._meta(args[0]), *args[1:], **kwargs)
            if calls.is_identity(func, kwargs):
                return args[0]
            if "out" in kwargs or not calls.returns_tensor(func):
                raise Refusal(f"it uses `{name}` on a tensor")
            return self._record(func, name, args, kwargs)
        finally:
            sys.setprofile(vetting)

    def _record(self, function: Callable[..., Any], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        reads: list[int] = []
        owner = args[:1] if args and isinstance(args[0], nn.Module) else ()
        operands, options = self._template((args[len(owner) :], kwargs), reads)
        with torch._C.DisableTorchFunction():
            result = self._symbols[reads[0]] if calls.is_in_place(name, kwargs) else self._symbol()
        writes = self._registers[id(result)].index
        self._ops.append(Op(function, (*owner, *operands), options, reads, writes, name, self._label))
        return result

    def _template(self, value: Any, reads: list[int]) -> Any:
        def convert(leaf: object) -> object:
            if register := self._registers.get(id(leaf)):
                reads.append(register.index)
                return register
            if not is_constant(leaf):
                raise Refusal(f"it returns or computes with a {type(leaf).__name__} that a trace cannot follow")
            return leaf

        return map_leaves(convert, value)

    def _meta(self, symbol: Tensor) -> Tensor:
        """A tensor of the symbol's shape. Most forwards never ask, so the ops are only replayed on demand."""
        self.read_shapes = True
        if not self._metas:
            # One type for all numbers, since autocast does not reconcile meta tensors.
            kinds = [torch.float32 if tensor.is_floating_point() else tensor.dtype for tensor in self._given]
            self._metas = [_EMPTY.new_empty(t.shape, dtype=kind) for t, kind in zip(self._given, kinds, strict=True)]
        self._metas += [None] * (len(self._symbols) - len(self._metas))
        for op in self._ops[self._evaluated :]:
            if op.function in calls.KEEP_SHAPE:
                self._metas[op.writes] = self._metas[op.reads[0]].detach()
            else:
                evaluate(op, self._metas)
        self._evaluated = len(self._ops)
        meta: Tensor = self._metas[self._registers[id(symbol)].index]
        return meta
