"""Turns PyTorch calls on placeholder tensors into a program's ops."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from spotweld import _torch
from spotweld._fuse import calls, modes
from spotweld._fuse.program import (
    Container,
    Op,
    Program,
    Refusal,
    Register,
    evaluate,
    is_constant,
    last_uses,
    map_leaves,
)
from spotweld._fuse.tracing import containers
from spotweld._fuse.tracing.sizes import Dependence, axis_read

_EMPTY = torch.empty(0, device="meta")
_SPLITS = {getattr(owner, name) for owner in (torch, Tensor) for name in ("chunk", "split", "unbind")}


def is_recording() -> bool:
    """Whether the caller is running inside a trace."""
    return isinstance(_torch.top_function_mode(), Recorder)


class Recorder(TorchFunctionMode):
    """A symbol is an empty tensor. While this mode is active every use of one arrives here, properties included."""

    def __init__(self) -> None:
        super().__init__()
        self.label = ""
        self.dependence = Dependence()
        self._modes = modes.current()
        self._given: list[tuple[torch.Size, torch.dtype]] = []
        self._symbols: list[Tensor] = []
        self._registers: dict[int, Register] = {}
        self._ops: list[Op] = []
        self._metas: list[Any] = []
        self._replayed = 0

    def given(self, tensor: Tensor) -> Tensor:
        """The symbol for an argument, a parameter or a buffer. They all come before the first op."""
        # One type for all numbers, since autocast does not reconcile meta tensors.
        self._given.append((tensor.shape, torch.float32 if tensor.is_floating_point() else tensor.dtype))
        symbol = self._symbol()
        symbol.__class__ = type(tensor)
        return symbol

    def record(self, function: Callable[..., Any], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        if modes.current() != self._modes:
            raise Refusal("it switches grad mode or autocast")
        reads: list[int] = []
        owner = args[:1] if function in calls.LAYERS else ()
        operands, options = self._template((args[len(owner) :], kwargs), reads)
        with _torch.without_torch_function():
            result = self._symbols[reads[0]] if calls.is_in_place(name, kwargs) else self._symbol()
        writes = self._registers[id(result)].index
        self._ops.append(Op(function, (*owner, *operands), options, reads, writes, name, self.label))
        return result

    def program(self, result: Any, holders: list[dict[str, Any]], names: list[str]) -> Program:
        returned: list[int] = []
        template = self._template(result, returned, is_result=True)
        last_use = last_uses(self._ops, len(self._symbols), returned)
        return Program(holders, names, self._ops, template, frozenset(returned), last_use)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # Only the model's code is vetted, not what runs from here.
        vetting = sys.getprofile()
        sys.setprofile(None)
        try:
            name, kwargs = calls.name(func), kwargs or {}
            if name in calls.QUERIES:
                return func(self._asked(name, args, sys._getframe(1)), *args[1:], **kwargs)
            if name == "_assert" and is_constant(args):
                return func(*args, **kwargs)
            if calls.is_identity(func, kwargs):
                return args[0]
            if func in _SPLITS:
                return self._split(func, name, args, kwargs)
            if kwargs.get("out") is not None or not calls.returns_tensor(func):
                raise Refusal(f"it uses `{name}`, which a trace cannot follow")
            return self.record(func, name, args, kwargs)
        finally:
            sys.setprofile(vetting)

    def _split(
        self, function: Callable[..., Any], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Tensor, ...]:
        """One register holds all the parts, whose number depends on sizes. Further ops take them out."""
        parts = self.record(function, name, args, kwargs)
        count = len(self._meta(parts, "shape"))
        return tuple(self.record(operator.getitem, name, (parts, index), {}) for index in range(count))

    def _symbol(self) -> Tensor:
        symbol = _EMPTY.detach()
        self._registers[id(symbol)] = Register(len(self._symbols))
        self._symbols.append(symbol)
        return symbol

    def _template(self, value: Any, reads: list[int], is_result: bool = False) -> Any:
        def convert(leaf: object) -> object:
            if register := self._registers.get(id(leaf)):
                reads.append(register.index)
                return register
            if is_result and containers.is_container(type(leaf)):
                make, parts = containers.take_apart(leaf)
                return Container(make, self._template(parts, reads, is_result))
            if not is_constant(leaf):
                raise Refusal(f"it uses or returns a value that a trace cannot follow ({type(leaf).__name__})")
            return leaf

        return map_leaves(convert, value)

    def _asked(self, name: str, args: tuple[Any, ...], caller: FrameType) -> Tensor:
        """A tensor that gives the answer to a query about `args[0]`."""
        register = self._registers[id(args[0])].index
        if (
            calls.QUERIES[name] != "shape"
            or register >= len(self._given)
            or any(op.writes == register for op in self._ops)
        ):
            return self._meta(args[0], calls.QUERIES[name])
        self.dependence.of_one.add((register, axis_read(name, args, caller)))
        return _EMPTY.new_empty(self._given[register][0])

    def _meta(self, symbol: Tensor, wanted: str) -> Tensor:
        """A tensor of the symbol's shape. Most forwards never ask, so the ops are only replayed on demand."""
        if not self._metas:
            self._metas = [_EMPTY.new_empty(shape, dtype=dtype) for shape, dtype in self._given]
        self._metas += [None] * (len(self._symbols) - len(self._metas))
        for op in self._ops[self._replayed :]:
            if op.function in calls.KEEP_SHAPE:
                self._metas[op.writes] = self._metas[op.reads[0]].detach()
            else:
                evaluate(op, self._metas)
            if op.name.startswith("squeeze"):  # Its result's rank depends on sizes.
                wanted = "shape"
        self._replayed = len(self._ops)
        self.dependence.add_all(wanted)
        meta: Tensor = self._metas[self._registers[id(symbol)].index]
        return meta
