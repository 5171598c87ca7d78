"""Says, without running a program, what its results will look like, and whether it may wait."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from spotweld import _torch
from spotweld._fuse import calls
from spotweld._fuse.lowering import ops, overlap
from spotweld._fuse.lowering.ops.common import VIEWS
from spotweld._fuse.lowering.stretch import preview
from spotweld._fuse.outline import made_up, properties
from spotweld._fuse.primitives.dropout import Draw
from spotweld._fuse.program import ALONE, REJECTED, UNKNOWN, Op, Program, Refusal, arguments, map_leaves

_MAX_FORECASTS, _MAX_LIKENESSES = 1024, 8

# A channel shuffle waits too, though PyTorch runs it: a batch that ran now would store all that the forward still
# holds. Its size and errors do not depend on values, and it draws no random numbers.
DEFERRABLE = set(filter(calls.is_pytorchs, (*ops.LOWERINGS, torch.channel_shuffle)))
HEAVY = {function for function, lowering in ops.LOWERINGS.items() if lowering in ops.HEAVY}


@dataclass(frozen=True, slots=True, eq=False)
class Form:
    """Only `_form` makes one, so that equal ones are the same object, which is quick to hash."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    strides: tuple[int, ...]
    is_own: bool  # Whether it is a batch's result and no view, so that an op which overwrites it may wait.
    is_planned: bool  # Whether a plan may make it, or it shows all of such a one.


_form = functools.lru_cache(4096)(Form)


@dataclass(frozen=True, slots=True)
class Forecast:
    forms: list[Any]  # For each register.
    sources: list[int]  # For each register, the one whose very tensor it holds: its own, but for a needless conversion.
    overwritten: list[int]  # The given registers that the program may write to.
    is_heavy: bool  # Whether it is a reason to begin a batch.
    is_idle: bool  # Whether it only returns what it was given.
    adds_history: bool  # Whether it overwrites a tensor so that it comes to need a gradient, and so do its views.
    spans_ranks: bool
    reason: str  # Why an op stays in PyTorch, if one does.
    backends: tuple[Any, ...] | None  # If one does, the switches that choose its kernel.
    draws: list[Draw]  # They cannot wait, since the forward may draw too, or set the seed.


class Step:
    """What joins a batch at once: one op, or all of a plain forward."""

    def __init__(self, program: Program, weights: int = 0) -> None:
        self.weights = weights  # How many of the tensors that it is given are a module's.
        self.program = program
        self._known: tuple[tuple[Any, dict[object, Forecast | Refusal]], ...] = ()  # For each likeness of weights.

    def forecast(self, context: object, forms: list[Any], weights: list[Tensor]) -> Forecast | Refusal:
        """Or why it must run now. That includes an error, which the forward may want to catch.

        The program is given tensors of these forms, then the weights.
        """
        for is_like, forecasts in self._known:  # noqa: B007
            if is_like(*weights):
                break
        else:
            list(map(form_of, weights))  # Refuses those that have none.
            forecasts = {}
            self._known = ((_torch.likeness(weights), forecasts), *self._known[: _MAX_LIKENESSES - 1])
        key = context, *forms
        forecast = forecasts.get(key)
        if forecast is None or (type(forecast) is Forecast and forecast.backends and _is_stale(forecast)):
            try:
                forecast = _forecast(self.program, [*forms, *map(form_of, weights)])
            except Refusal as refusal:
                forecast = Refusal(str(refusal))  # Without its traceback.
            if len(forecasts) >= _MAX_FORECASTS:
                forecasts.clear()
            forecasts[key] = forecast
        return forecast


def _is_stale(forecast: Forecast) -> bool:
    return forecast.backends != _torch.backends()


def form_of(tensor: Tensor) -> Form:
    try:
        return _form(*properties(tensor), tensor.stride(), False, False)
    except RuntimeError:
        raise Refusal("an operand is sparse or nested") from None


def may_be_view(form: object) -> bool:
    """Of a result."""
    return type(form) is Form and not form.is_own


def result_form(op: Op, forms: Any) -> Any:
    """`forms` has its operands' by register."""
    if not _may_wait(op):
        raise Refusal(UNKNOWN)
    if op.function is operator.getitem:
        return forms[op.reads[0]][op.args[1]]
    if op.writes == op.reads[0]:
        return forms[op.writes]
    return (op.function not in calls.SPLITS and _lowered(op, forms)[0]) or _rehearsed(op, forms)[0]


def _forecast(program: Program, given: list[Form]) -> Forecast:
    if not all(map(_may_wait, program.ops)):
        raise Refusal(UNKNOWN)
    if len({form.device for form in given}) != 1 or given[0].device.type not in ("cpu", "cuda"):
        raise Refusal("its operands are not all on the CPU, or on one GPU")

    forms: list[Any] = [*given, *[None] * (len(program.last_use) - len(given))]
    sources, overwritten, is_heavy, reason = list(range(len(forms))), set(), False, ""
    adds_history = False
    draws = []
    for op in program.ops:
        first = sources[op.reads[0]]
        form, objection = (None, "") if op.function is operator.getitem else _lowered(op, forms)
        if op.function in calls.DROPOUTS:
            if not (form and forms[first].is_planned):  # Between plans, PyTorch's own op is faster.
                raise Refusal(objection or ALONE)
            draws.append(Draw.of(op.function, forms[first], form.device, op.kwargs["p"], op.kwargs["inplace"]))
        if op.writes == op.reads[0]:
            is_counter = form and forms[first].dtype == torch.int64
            if not (form and (forms[first].is_own or is_counter or op.function in calls.DROPOUTS)):
                raise Refusal(objection or "it overwrites a tensor from outside the plan")
            overwritten.add(first)
            x = forms[first]
            if form.requires_grad and not x.requires_grad:
                if any(map(may_be_view, forms[len(given) :])):
                    raise Refusal("it gives a gradient to a tensor that may have views")
                adds_history = True
            form = _form(x.shape, x.dtype, x.device, form.requires_grad, x.strides, x.is_own, x.is_planned)
            forms[:] = [form if source == first else old for source, old in zip(sources, forms, strict=True)]
        elif op.function is operator.getitem:
            forms[op.writes] = forms[first][op.args[1]]
        elif form and ops.LOWERINGS[op.function] not in VIEWS:
            forms[op.writes] = form
            is_heavy |= op.function in HEAVY
        else:
            forms[op.writes], is_operand = _rehearsed(op, forms)
            sources[op.writes] = first if is_operand else op.writes
        if "norm" in op.name.lower():  # It may have running statistics.
            overwritten.update(sources[register] for register in op.reads[1:])
        reason = reason or objection
    if any(getattr(forms[register], name) != value for register, name, value in program.assumed):
        raise Refusal("a result has another type than when it was traced")
    is_idle = not overwritten and all(sources[op.writes] != op.writes for op in program.ops)
    spans_ranks, backends = any(map(overlap.has_collectives, program.ops)), _torch.backends() if reason else None
    written = [register for register in overwritten if register < len(given)]
    return Forecast(forms, sources, written, is_heavy, is_idle, adds_history, spans_ranks, reason, backends, draws)


def _may_wait(op: Op) -> bool:
    if op.function is functional.scaled_dot_product_attention:
        return not (op.args[4] if len(op.args) > 4 else op.kwargs.get("dropout_p"))
    return op.function is operator.getitem or op.function in DEFERRABLE


def _lowered(op: Op, forms: Sequence[Any]) -> tuple[Form | None, str]:
    if op.function not in ops.LOWERINGS:
        return None, UNKNOWN
    outlines = {i: made_up(i, forms[i], forms[i].device, forms[i].requires_grad) for i in op.reads}
    try:
        y = preview(op, outlines)
    except Refusal as refusal:
        return None, str(refusal)
    return _form(torch.Size(y.shape), y.dtype, y.device, y.requires_grad, y.strides, True, True), ""


def _rehearsed(op: Op, forms: Sequence[Any]) -> tuple[Any, bool]:
    """Runs an op in PyTorch, on memory that nobody has written. Also says if the result is its first operand."""
    if not all(forms[register].dtype.is_floating_point for register in op.reads[1:]):
        raise Refusal(UNKNOWN)  # Indices' values matter.
    dummies = {
        register: torch.empty_strided(x.shape, x.strides, dtype=x.dtype, device=x.device, requires_grad=x.requires_grad)
        for register in op.reads
        for x in [forms[register]]
    }
    args, kwargs = arguments(op, dummies.__getitem__)
    try:
        # A checkpoint counts what is saved.
        with torch.autograd.graph.saved_tensors_hooks(lambda _: None, torch.empty):
            result = op.function(*args, **kwargs)
    except Exception:
        raise Refusal(REJECTED) from None
    if result is dummies[op.reads[0]]:
        return forms[op.reads[0]], True
    storages = [dummy.untyped_storage() for dummy in dummies.values()]

    def form(y: Tensor) -> Form:
        if y is NotImplemented or y.device != forms[op.reads[0]].device or y.dim() == 0:
            raise Refusal(UNKNOWN)
        is_own, x = y.untyped_storage() not in storages, forms[op.reads[0]]
        is_whole = y is result and y.numel() == x.shape.numel()
        is_planned = op.function in ops.LOWERINGS and x.is_planned and is_whole
        return _form(y.shape, y.dtype, y.device, y.requires_grad, y.stride(), is_own, is_planned)

    return map_leaves(form, result), False
