"""`quantize`.

A layer's own error says little about what it does to the model's results: ResNets have layers that move them 30 times
as far as others of the same error. So each layer is rounded in turn, and the model's results are compared.
"""

from __future__ import annotations

import inspect
import math
import numbers
import warnings
from collections.abc import Iterable, Mapping
from importlib import import_module, util
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from spotweld import _core
from spotweld._fuse import calibration, modes
from spotweld._fuse.calibration import Calibration
from spotweld._fuse.inspection import probing
from spotweld._fuse.inspection.containers import map_tensors, named_state, tensors_in
from spotweld._fuse.inspection.rehearsal import a_copy, forward_parameters, require_weights, same_random_numbers
from spotweld._fuse.inspection.report import module_name
from spotweld._fuse.install import Model, excluded_modules, fuse_rest, require_module, submodules
from spotweld._fuse.interpreter import EXCLUDED
from spotweld._fuse.lowering.builder import type_name

_TYPES = {"int8": torch.int8, "float8_e4m3": torch.float8_e4m3fn, "float8_e4m3fn": torch.float8_e4m3fn}

Item = TypeVar("Item")


def quantize(
    model: Model,
    batches: Iterable[Any],
    dtype: str | torch.dtype = "int8",
    *,
    exclude: Iterable[str] = (),
    budget: float = 0.1,
) -> Model:
    """Makes the model's eval calls without gradients run in "int8" or "float8_e4m3", in place, and returns it.

    A batch is a tensor, a tuple or a list of arguments, or a dictionary of keywords. They should be like the data that
    the model will get. `exclude` names submodules that keep their type. More layers keep theirs if the results would
    move by more than `budget` times their spread. The model is fused, if it was not.
    """
    require_module("quantize", model)
    if not isinstance(dtype, (str, torch.dtype)) or (narrow := _TYPES.get(type_name(dtype))) is None:
        raise _core.Error(f'quantize: the dtype must be "int8" or "float8_e4m3", got {dtype!r}')
    if isinstance(batches, (Tensor, Mapping, str)) or not isinstance(batches, Iterable):
        raise TypeError(f"quantize: expected a list or a loader of batches, such as [x], got {type(batches).__name__}")
    if isinstance(budget, bool) or not isinstance(budget, (float, numbers.Real)) or not budget > 0:
        raise _core.Error(f"quantize: the budget must be a number above 0, such as 0.03, got {budget!r}")
    excluded = submodules("quantize", model, exclude) | excluded_modules(model)
    require_weights("quantize", model)
    if modes.is_disabled():
        return model

    layers = {path: module for path, module in model.named_modules() if isinstance(module, calibration.LAYERS)}
    with torch.no_grad(), modes.autocasting((False, False)), a_copy(model) as twin, modes.disabled():
        trials = _Trials(twin, layers, narrow)
        trials.watch(batches)
        found = {path: trials.calibrate(path, layer in excluded) for path, layer in _progress(layers.items(), "layer")}
    found = _within_budget(found, budget)

    fuse_rest(model)
    for path, layer in layers.items():
        vars(layer)[calibration.ATTRIBUTE] = tuple(found[path])
    if all(each.objection for each in found.values()):
        why = "; ".join(dict.fromkeys(each.objection for each in found.values())) or "it has no convolution or Linear"
        warnings.warn(f"quantize: no layer of this {type(model).__name__} will run in 8 bits: {why}", stacklevel=2)
    return model


def _progress(items: Iterable[Item], unit: str) -> Iterable[Item]:
    if util.find_spec("tqdm") is None:
        return items
    bar: Iterable[Item] = import_module("tqdm.auto").tqdm(items, "quantize", unit=unit, leave=False)
    return bar


class _Trials:
    """Calls of a copy of the model, in fp32: the rounding of 16 bits would drown a single layer's."""

    def __init__(self, twin: nn.Module, layers: Iterable[str], dtype: torch.dtype) -> None:
        self._twin, self._dtype = twin, dtype
        for _, weight in named_state(twin):
            weight.data = probing.widened(weight.data)
        for module in twin.modules():
            module.training = False
        self._paths = {twin.get_submodule(path): path for path in layers}
        self._devices = {x.device for x in twin.parameters()}
        self._seen: dict[str, probing.Seen] = {}
        # For each layer, the arguments and the results of the first batch that gave it more than zeros.
        self._samples: dict[str, tuple[Any, list[Tensor]]] = {}

    def watch(self, batches: Iterable[Any]) -> None:
        number = 0
        for number, batch in enumerate(_progress(batches, "batch"), 1):
            arguments = self._arguments(batch, number)
            with probing.watching(self._paths, self._seen):
                results = self._call(arguments)
            for path, seen in self._seen.items():
                if not seen.inputs.is_finite:
                    raise _core.Error(f"quantize: on batch {number}, NaN or infinity reaches {module_name(path)}")
            if any(y.isnan().any() for y in results):
                raise _core.Error(f"quantize: on batch {number}, the model returns NaN")
            reached = [path for path, seen in self._seen.items() if path not in self._samples and seen.inputs.has_any]
            if (reached or number == 1) and not any(map(torch.numel, results)):
                raise _core.Error(
                    f"quantize: the model returns no floating-point number for batch {number}, to judge errors by"
                )
            self._samples |= dict.fromkeys(reached, (arguments, results))
        if not number:
            raise _core.Error("quantize: there are no batches to calibrate on")

    def calibrate(self, path: str, is_excluded: bool) -> Calibration:
        seen, name = self._seen.get(path), type_name(self._dtype)
        if is_excluded or seen is None:
            return Calibration(name, 0.0, None, EXCLUDED if is_excluded else "the batches did not reach it")
        if (objection := min(seen.objections)) or (limit := seen.inputs.limit(self._dtype)) is None:
            return Calibration(name, 0.0, None, objection or "its inputs were zero, or beyond any scale")
        arguments, references = self._samples[path]
        with probing.rounding({x: path for x, own in self._paths.items() if own == path}, limit, self._dtype):
            results = self._call(arguments)
        return Calibration(name, limit, probing.distance(results, references), "")

    def _arguments(self, batch: Any, number: int) -> Any:
        args: tuple[Any, ...]
        if isinstance(batch, Mapping):
            args, kwargs = (), dict(batch)
        else:
            args, kwargs = tuple(batch) if isinstance(batch, (tuple, list)) else (batch,), {}
            args = args[: _count_positional(self._twin)]  # Without a loader's labels.
        tensors = tensors_in((args, kwargs))
        if not tensors:
            raise TypeError(f"quantize: batch {number} holds no tensor; it is a {type(batch).__name__}")
        if any(x.isnan().any() for x in tensors):
            raise _core.Error(f"quantize: batch {number} has a NaN")
        return self._copied((args, kwargs))

    def _copied(self, arguments: Any) -> Any:
        """The model may overwrite its inputs, and a loader its batch."""
        device = next(iter(self._devices)) if len(self._devices) == 1 else None
        return map_tensors(lambda x: probing.widened(x.to(device, copy=True)), arguments)

    def _call(self, arguments: tuple[Any, Any]) -> list[Tensor]:
        args, kwargs = self._copied(arguments)
        with same_random_numbers([*self._twin.parameters(), *tensors_in(arguments)]):
            return [y.clone() for y in tensors_in(self._twin(*args, **kwargs)) if y.is_floating_point()]


def _count_positional(model: nn.Module) -> int | None:
    kinds = [parameter.kind for parameter in forward_parameters(model)]
    if inspect.Parameter.VAR_POSITIONAL in kinds:
        return None
    return sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds)


def _within_budget(found: Mapping[str, Calibration], budget: float) -> dict[str, Calibration]:
    """The layers with the least errors come first. Errors add as squares."""
    chosen, total = dict(found), 0.0
    for error, path in sorted((each.error, path) for path, each in found.items() if each.error is not None):
        if (total := math.hypot(total, error)) > budget:
            chosen[path] = found[path]._replace(objection="it would lose too much")
    return chosen
