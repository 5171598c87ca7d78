"""What a plain forward may do where no proxy sees it: in builtins, in its bytecode and in what it returns."""

from __future__ import annotations

import dis
import functools
import itertools
import math
import operator
from collections import OrderedDict
from types import BuiltinFunctionType, CodeType
from typing import Any

import torch

from spotweld import _torch
from spotweld._fuse.lowering.ops import HEAVY, LOWERINGS, is_contraction
from spotweld._fuse.program import Program, Refusal, is_constant

# These depend on their arguments alone, or on the modes that a trace belongs to.
_PURE: list[Any] = [bool, dict, enumerate, float, frozenset, int, list, range, reversed, set, slice, str, tuple, zip]
_PURE += [abs, all, any, divmod, filter, getattr, hasattr, iter, len, map, max, min, next, pow, round, sorted, sum]
_PURE += [OrderedDict, functools.reduce, itertools.chain, itertools.islice, itertools.pairwise, itertools.product]
_PURE += [itertools.repeat, operator.add, operator.index, operator.mul, *filter(callable, vars(math).values())]
_PURE += [torch.get_autocast_dtype, torch.is_autocast_enabled, torch.is_grad_enabled, _torch.is_jit_tracing]
PURE_IDS = {id(value) for value in _PURE if type(value) in (type, BuiltinFunctionType)} - {id(type(math.__loader__))}

# A handler would miss the errors of ops, which run after the trace.
_FORBIDDEN = dict.fromkeys(("PUSH_EXC_INFO", "SETUP_FINALLY", "SETUP_WITH"), "has a `try` or a `with`")
_FORBIDDEN |= dict.fromkeys(("DELETE_GLOBAL", "STORE_GLOBAL"), "sets a global")
_FORBIDDEN |= dict.fromkeys(("MATCH_CLASS", "MATCH_MAPPING", "MATCH_SEQUENCE"), "has a `match`")


@functools.lru_cache(4096)
def objection_to(code: CodeType, outer: frozenset[str]) -> str | None:
    """To what code can do without a proxy's help. `outer` has the variables of closures that were made outside."""
    steps = list(dis.get_instructions(code))
    for before, step in itertools.pairwise([steps[0], *steps]):  # Python 3.10 begins with no `RESUME`.
        if step.opname in _FORBIDDEN:
            return _FORBIDDEN[step.opname]
        if step.opname in ("DELETE_DEREF", "STORE_DEREF") and step.argval in outer:
            return "sets a closure's variable"
        # Two symbols may stand for one tensor. No global is a symbol.
        if step.opname == "IS_OP" and (step.is_jump_target or before.opname not in ("LOAD_CONST", "LOAD_GLOBAL")):
            return "compares identities"
    inner = (objection_to(constant, outer) for constant in code.co_consts if type(constant) is CodeType)
    return next(filter(None, inner), None)


def contents(items: Any) -> list[object]:
    return [*items, *items.values()] if isinstance(items, dict) else list(items)


def require_ready_weights(program: Program, weights: range) -> None:
    """An unknown op that makes a layer's weight, such as a weight norm, would end a plan. Under a tape it need not."""
    derived, late = set(weights), set[int]()
    for op in program.ops:
        if op.function in LOWERINGS and is_contraction(op.function) and not late.isdisjoint(op.reads[1:]):
            raise Refusal("it computes a layer's weight")
        if derived.issuperset(op.reads) and LOWERINGS.get(op.function) not in HEAVY:
            derived.add(op.writes)
            if op.function not in LOWERINGS or not late.isdisjoint(op.reads):
                late.add(op.writes)


def require_new(result: Any, seen: set[int]) -> None:
    """Each call will build the result's containers anew, so none of them may be shared."""
    if type(result) in (dict, OrderedDict, list, tuple):
        if id(result) in seen or (type(result) in (dict, OrderedDict) and not is_constant(tuple(result))):
            raise Refusal("it returns a container that is shared")
        if type(result) is not tuple:
            seen.add(id(result))
        for item in contents(result):
            require_new(item, seen)
