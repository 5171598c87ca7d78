"""`export`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from spotweld import _core, _torch
from spotweld._fuse import calls, modes
from spotweld._fuse.deferral.placeholder import METADATA
from spotweld._fuse.inspection.containers import map_tensors, named_leaves, named_state, named_tensors, tensors_in
from spotweld._fuse.inspection.observer import Observer
from spotweld._fuse.inspection.rehearsal import a_copy, forward_parameters, require_weights, same_random_numbers
from spotweld._fuse.inspection.report import Unfused, list_unfused, module_name
from spotweld._fuse.install import fuse_rest, require_module
from spotweld._fuse.lowering.builder import type_name
from spotweld._fuse.lowering.stretch import Stretch
from spotweld._fuse.program import Op
from spotweld._plan import Plan

_OUTSIDE = "it runs outside the forward, as a hook of the model itself does"
_LAYOUT = {*METADATA, "is_contiguous", "stride"}


def export(model: nn.Module, /, *inputs: Any, **keywords: Any) -> Plan:
    """A plan that holds the model's weights, and computes what the model does for inputs like these.

    It calls a copy of the model twice, without gradients and under the current autocast. A call must be one plan.
    """
    require_module("export", model)
    if (path := next((path for path, module in model.named_modules() if module.training), None)) is not None:
        raise _core.Error(f"export: {path or 'the model'} is in training mode; call model.eval() first")
    require_weights("export", model)
    if modes.is_disabled() or modes.thread.is_disabled:
        raise _core.Error(f"export: {modes.DISABLED if modes.is_disabled() else 'it is called under `disabled()`'}")
    with torch.no_grad(), modes.exporting(), a_copy(model) as twin:
        fuse_rest(twin)
        with same_random_numbers([*twin.parameters(), *twin.buffers(), *tensors_in((inputs, keywords))]):
            # Only a later call shows whether the forward reads what it has kept, such as a stream's last frame.
            first, second = [_record(twin, inputs, keywords) for _ in range(2)]
    if change := first.difference(second):
        raise _core.Error(f"export: {change} from one call to the next, but a plan has no state")
    return Plan(first.recording.compile_with(first.device, first.weights))


class _Recorded(NamedTuple):
    recording: _core.Recording
    weights: dict[str, Any]  # Each one's type, shape and bytes.
    device: str

    def difference(self, other: _Recorded) -> str | None:
        if str(self.recording) != str(other.recording):
            return "the forward's ops or their operands change"
        changed = (name for name, (*_, data) in self.weights.items() if not data.equal(other.weights[name][-1]))
        return next((f"{name} changes" for name in changed), None)


def _record(model: nn.Module, inputs: Sequence[Any], keywords: Mapping[str, Any]) -> _Recorded:
    # An input of its own for each argument, in a layout that a caller can make.
    args, kwargs = map_tensors(Tensor.clone, (inputs, keywords))
    given = dict(named_tensors(_by_name(model, args, kwargs)))
    call = _Call(model, given)
    result = call.observe(model, args, kwargs, _OUTSIDE)
    return _renamed(call.only_plan(), call.sources, given, _results(result))


class _Identity(NamedTuple):
    """Deferral may hand on another object for the same tensor."""

    storage: int
    layout: tuple[object, ...]


def _identify(x: Tensor) -> _Identity | None:
    with _torch.without_torch_function():
        if not _torch.has_storage(x) or x.is_nested:
            return None
        return _Identity(_torch.storage_id(x), (x.storage_offset(), x.shape, x.stride(), x.dtype, x.is_neg()))


class _Run(NamedTuple):
    module: str
    stretch: Stretch
    inputs: list[Tensor]
    outputs: list[_Identity | None]


class _Call(Observer):
    def __init__(self, model: nn.Module, given: Mapping[str, Tensor]) -> None:
        super().__init__(model)
        # Found before the call, since what the forward makes or caches may differ from call to call.
        named = [*given.items(), *named_state(model)]
        self.sources = {_identify(x): (name, x) for name, x in reversed(named)}
        self._runs: list[_Run] = []
        self._unfused: list[Unfused] = []
        self._reads: list[Unfused] = []
        # The arguments' memory and the plan's results. Holding it keeps its numbers from being used again.
        self._varying = {_torch.storage_id(x): x.untyped_storage() for x in given.values() if _torch.has_storage(x)}

    def fused(self, stretch: Stretch, ops: list[Op], values: list[Any]) -> None:
        self._runs.append(_Run(self.path(ops[0].label), stretch, [values[i] for i in stretch.given], []))

    def produced(self, outputs: Sequence[Tensor]) -> None:
        self._runs[-1].outputs.extend(map(_identify, outputs))
        self._varying |= {_torch.storage_id(y): y.untyped_storage() for y in outputs}

    def unfused(self, item: Unfused) -> None:
        self._unfused.append(item)

    def trips(self, function: Callable[..., Any]) -> bool:
        return calls.name(function) not in _LAYOUT

    def passed(self, name: str, tensors: Sequence[Tensor]) -> None:
        varies = any(found and found.storage in self._varying for found in map(_identify, tensors))
        if name == "__setitem__" or (varies and name not in _LAYOUT):
            self._reads.append(Unfused(self.path(), name, "it needs a tensor's values or memory", calls.source()))

    def only_plan(self) -> _Run:
        runs, unfused = self._runs, dict.fromkeys(self._unfused or self._reads)
        if unfused:
            raise _core.Error(list_unfused("export: the model is not one plan, as these stay in PyTorch", unfused))
        if len(runs) != 1:
            starts = f", which begin at {', '.join(module_name(run.module) for run in runs)}" * bool(runs)
            raise _core.Error(f"export: the model is not one plan, but {len(runs)}{starts}")
        if runs[0].stretch.draws or runs[0].stretch.node.states:
            raise _core.Error("export: the model draws a dropout or updates a running statistic, even in eval mode")
        now = {(name, _identify(x)) for name, x in named_state(self.model)}
        for identity in map(_identify, runs[0].inputs):
            if identity and identity in self.sources and identity.storage not in self._varying:
                name, _ = self.sources[identity]
                if (name, identity) not in now:
                    raise _core.Error(f"export: the forward replaces {name}, but a plan has no state")
        return runs[0]


def _by_name(model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments, under the names of the forward's parameters where those have any."""
    names = [p.name for p in forward_parameters(model) if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return {names[i] if i < len(names) else f"input{i}": arg for i, arg in enumerate(args)} | dict(kwargs)


def _results(result: object) -> list[tuple[str, object]]:
    named = ((name if name[:1].isalpha() else f"output{name}", y) for name, y in named_leaves(result))
    return [(name, y) for name, y in named if y is not None]


def _renamed(
    run: _Run,
    sources: Mapping[_Identity | None, tuple[str, Tensor]],
    given: Mapping[str, Tensor],
    results: list[tuple[str, object]],
) -> _Recorded:
    """The run's graph, with the model's names, one input for each tensor, and the outputs that the call returns."""
    recording, names = _core.Recording(), set[str]()
    positions: list[int] = []  # What each of the run's records has become.
    declared: dict[_Identity | None, int] = {}
    outputs: list[tuple[list[int], dict[str, Any]]] = []
    weights: dict[str, Any] = {}

    def claim(name: str, reserved: Collection[str] = ()) -> str:
        while name in names or name in reserved:
            name += "_"
        names.add(name)
        return name

    def declare(x: Tensor, attributes: dict[str, Any]) -> int:
        if (identity := _identify(x)) not in sources:
            raise _core.Error(
                f"export: the forward reads a {type_name(x.dtype)} tensor of shape {tuple(x.shape)} that is neither "
                "an argument nor the model's; if it is constant, make it a buffer"
            )
        if identity not in declared:
            name, source = sources[identity]
            is_weight = given.get(name) is not source
            name = claim(name, given if is_weight else ())
            if is_weight:
                elements = x.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
                data = elements.as_strided((x.numel(),), (1,)).view(torch.uint8)
                weights[name] = attributes["dtype"], attributes["shape"], data
            declared[identity] = recording.add("input", [], attributes | {"name": name})
        return declared[identity]

    inputs = iter(run.inputs)
    for op, old, attributes in run.stretch.node.graph._recording.records:
        operands = [positions[operand] for operand in old]
        if op == "output":
            outputs.append((operands, attributes))
            positions.append(-1)
        else:
            positions.append(
                declare(next(inputs), attributes) if op == "input" else recording.add(op, operands, attributes)
            )

    if not results:
        raise _core.Error("export: the model returns no tensor")
    for name, y in results:
        if not isinstance(y, Tensor) or _identify(y) not in run.outputs:
            kind = "an argument, a weight or a constant" if isinstance(y, Tensor) else f"of type {type(y).__name__}"
            raise _core.Error(
                f"export: the model's result {name} is {kind}; a plan returns only tensors that it computes"
            )
        operands, attributes = outputs[run.outputs.index(_identify(y))]
        recording.add("output", operands, attributes | {"name": claim(name)})
    return _Recorded(recording, weights, run.stretch.node.compiled.device)
