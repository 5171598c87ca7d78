"""Finds code that could tell that its ops are deferred, and would then do something else, or that writes unseen."""

from __future__ import annotations

import dis
import functools
import itertools
import re
from collections.abc import Iterable
from contextlib import suppress
from operator import itemgetter
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.jit import ScriptFunction, ScriptModule
from torch.utils.hooks import RemovableHandle

from spotweld import _torch
from spotweld._fuse import calls
from spotweld._fuse.tracing.guard import Guard
from spotweld._fuse.tracing.sandbox import FusedForward

ASKS_TYPE = "it asks whether a `type` is `Tensor`"
# It is taken only if no mode is active, and gives zeros where a sequence is padded.
FAST_PATH = "it has PyTorch's fast path for transformers"
NODE_HOOK = "it or a submodule has a hook from `register_backward_hook`"
SCRIPT = "it calls TorchScript that may overwrite a tensor"  # No mode sees that, so a waiting op would read too late.

_TRANSFORMERS = (nn.TransformerEncoder, nn.TransformerEncoderLayer)
_HOOKS, _GLOBAL_HOOKS = itemgetter(*_torch.HOOKS), itemgetter(*_torch.GLOBAL_HOOKS)
_OPAQUE = ("prim::CallFunction", "prim::CallMethod", "prim::fork")
_WRITTEN = re.compile(r"Tensor\(\w+!")
_REACH = 12  # Instructions, from `type` to what its result is compared with.


class _Reading(NamedTuple):
    asks_type: bool
    globals: set[str]
    attributes: set[str]


def own_objection(module: nn.Module) -> str | None:
    """To running its class's forward under a tape."""
    if isinstance(module, _TRANSFORMERS) and not module.training:
        return FAST_PATH
    kind: Any = type(module)
    return _forward_objection(kind, kind.forward)


class Survey:
    """Looks at all that would get a tape's placeholders without a region to ask first: hooks, and other modules."""

    def __init__(self, root: nn.Module) -> None:
        self.guard = Guard()  # The survey is good while it holds.
        self._members = list(root.modules())
        self._of_modules = next(filter(None, map(self._look_at, self._members)), None)
        self._next_hook = -1  # Hooks are numbered in the order of their registration. Those before it are harmless.

    def objection(self) -> str | None:
        if self._of_modules or self._next_hook == (next_hook := RemovableHandle.next_id):
            return self._of_modules
        # The root's own hooks run outside its forward.
        tables = itertools.chain(_GLOBAL_HOOKS(vars(nn.modules.module)), *map(_HOOKS, map(vars, self._members[1:])))
        hooks = [table[number] for table in filter(None, tables) for number in table if number >= self._next_hook]
        if hooks and any(map(_torch.has_node_hook, self._members)):
            return NODE_HOOK
        if not (objection := _objection(hooks, object)):
            self._next_hook = next_hook
        return objection

    def _look_at(self, module: nn.Module) -> str | None:
        if isinstance(module, ScriptModule):
            return _objection(_torch.script_methods(module), object)
        guard, state = self.guard, vars(module)
        if guard.is_set(state, _torch.CHILDREN):
            guard.length(children := guard.item(state, _torch.CHILDREN))
            for name in children:
                guard.item(children, name)
        if isinstance(module, _TRANSFORMERS):
            guard.item(state, "training")
        functions = [value for name, value in state.items() if callable(value) and name != "forward"]
        if isinstance(forward := state.get("forward"), FusedForward):
            return _objection([forward.inner, *functions], object)
        return own_objection(module) or _objection([forward, *functions], object)


@functools.lru_cache(4096)
def _forward_objection(kind: type, forward: object) -> str | None:
    return _objection([forward], kind)


def _objection(functions: Iterable[Any], kind: type) -> str | None:
    """To these, or to the functions and the methods of `kind` that they name."""
    pending, seen = [(function, kind) for function in functions], set()
    while pending:
        function, kind = pending.pop()
        if type(function) in (MethodType, staticmethod, classmethod):
            pending.append((function.__func__, type(getattr(function, "__self__", None))))
        elif type(function) is functools.partial:
            pending.append((function.func, kind))
        elif type(function) in (ScriptFunction, torch.ScriptMethod):
            if _may_overwrite(function.inlined_graph):
                return SCRIPT
        elif type(function) is not FunctionType:
            if callable(function) and not isinstance(function, (type, nn.Module)):
                method = type(function).__call__
                pending += [(method, type(function))] * (type(method) is FunctionType)
        elif function not in seen:
            seen.add(function)
            pending.append((vars(function).get("__wrapped__"), kind))
            if not (calls.is_pytorchs(function) or function.__globals__ is vars(torch)):
                if (reading := _read(function.__code__)).asks_type:
                    return ASKS_TYPE
                pending += [(value, kind) for value in _named(function, kind, reading)]
    return None


def _may_overwrite(block: Any) -> bool:
    """Of TorchScript's graph. A schema marks what its op writes to as `Tensor(a!)`."""
    return any(
        node.kind() in _OPAQUE or _WRITTEN.search(node.schema()) or any(map(_may_overwrite, node.blocks()))
        for node in block.nodes()
    )


def _named(function: FunctionType, kind: type, reading: _Reading) -> list[object]:
    values = list(map(function.__globals__.get, reading.globals))
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # It is empty.
            values.append(cell.cell_contents)
    owners = [*kind.__mro__, *[value for value in values if issubclass(type(value), (ModuleType, type))]]
    return values + [vars(owner).get(name) for owner in owners for name in reading.attributes]


@functools.lru_cache(4096)
def _read(code: CodeType) -> _Reading:
    steps = _steps(code)
    starts = [i for i, step in enumerate(steps) if (step.opname, step.argval) == ("LOAD_GLOBAL", "type")]
    near = (itertools.takewhile(_is_no_message, steps[max(i - 1, 0) : i + _REACH]) for i in starts)
    return _Reading(
        any(step.argval == "Tensor" for step in itertools.chain.from_iterable(near)),
        {step.argval for step in steps if step.opname == "LOAD_GLOBAL"},
        {step.argval for step in steps if step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")},
    )


def _steps(code: CodeType) -> list[dis.Instruction]:
    """Its own instructions, then those of the functions inside it."""
    inner = [step for constant in code.co_consts if type(constant) is CodeType for step in _steps(constant)]
    return [*dis.get_instructions(code), *inner]


def _is_no_message(step: dis.Instruction) -> bool:
    return not step.opname.startswith(("FORMAT", "RAISE"))
