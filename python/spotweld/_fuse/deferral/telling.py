"""Finds code that could tell that its ops are deferred, and would then do something else."""

from __future__ import annotations

import dis
import functools
import itertools
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.jit import ScriptModule
from torch.utils.hooks import RemovableHandle

from spotweld import _torch
from spotweld._fuse import calls
from spotweld._fuse.tracing.sandbox import FusedForward

ASKS_TYPE = "it asks whether a `type` is `Tensor`"
# It is taken only if no mode is active, and gives zeros where a sequence is padded.
FAST_PATH = "it has PyTorch's fast path for transformers"
NODE_HOOK = "it or a submodule has a hook from `register_backward_hook`"

_TRANSFORMERS = (nn.TransformerEncoder, nn.TransformerEncoderLayer)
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
    return ASKS_TYPE if _forward_asks_type(kind, kind.forward) else None


class Survey:
    """Looks at all that would get a tape's placeholders without a region to ask first: hooks, and other modules."""

    def __init__(self) -> None:
        self._last: tuple[object, str | None] = None, None

    def objection(self, module: nn.Module) -> str | None:
        if own := own_objection(module):
            return own
        now = RemovableHandle.next_id, module.training  # The first counts the hooks ever registered.
        if self._last[0] != now or self._last[1]:  # Nothing counts those that are removed.
            self._last = now, next(filter(None, _objections(module)), None)
        return self._last[1]


def _objections(root: nn.Module) -> Iterator[str | None]:
    functions = [hook for name in _torch.GLOBAL_HOOKS for hook in vars(nn.modules.module)[name].values()]
    for module in root.modules():
        state = vars(module)
        if _torch.has_node_hook(module):
            yield NODE_HOOK
        if isinstance(forward := state.get("forward"), FusedForward):
            forward = forward.inner
        elif not isinstance(module, ScriptModule):
            yield own_objection(module)
        if forward is not None:
            functions.append(forward)
        functions += [value for name, value in state.items() if callable(value) and name != "forward"]
        if module is not root:
            functions += [hook for name in _torch.HOOKS for hook in state[name].values()]
    yield ASKS_TYPE if _asks_type(functions, object) else None


@functools.lru_cache(4096)
def _forward_asks_type(kind: type, forward: object) -> bool:
    return _asks_type([forward], kind)


def _asks_type(functions: Iterable[Any], kind: type) -> bool:
    """Whether these may ask if `type(x) is Tensor`, or the functions and the methods of `kind` that they name."""
    pending, seen = [(function, kind) for function in functions], set()
    while pending:
        function, kind = pending.pop()
        if type(function) in (MethodType, staticmethod, classmethod):
            pending.append((function.__func__, type(getattr(function, "__self__", None))))
        elif type(function) is functools.partial:
            pending.append((function.func, kind))
        elif type(function) is not FunctionType:
            if callable(function) and not isinstance(function, (type, nn.Module)):
                method = type(function).__call__
                pending += [(method, type(function))] * (type(method) is FunctionType)
        elif function not in seen:
            seen.add(function)
            pending.append((vars(function).get("__wrapped__"), kind))
            if not (calls.is_pytorchs(function) or function.__globals__ is vars(torch)):
                if (reading := _read(function.__code__)).asks_type:
                    return True
                pending += [(value, kind) for value in _named(function, kind, reading)]
    return False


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
