"""Calls a copy of a model, so that looking at it changes nothing."""

from __future__ import annotations

import copy
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FunctionType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from spotweld import _core, _torch
from spotweld._fuse.inspection.backup import Backup
from spotweld._fuse.inspection.observer import Observer
from spotweld._fuse.install import fuse, is_fused, unfuse
from spotweld._fuse.modes import DISABLED, is_disabled
from spotweld._fuse.program import map_leaves
from spotweld._fuse.region import region_of, set_region

AnyObserver = TypeVar("AnyObserver", bound=Observer)


def rehearse(
    kind: Callable[[nn.Module], AnyObserver], model: nn.Module, args: Any, kwargs: dict[str, Any]
) -> AnyObserver:
    """Returns the observer that has followed the call. The copy is fused if `fuse` has seen no part of it."""
    with _itself(model) if is_sharded(model) else a_copy(model) as twin:
        observer = kind(twin)
        with same_random_numbers([*twin.parameters(), *twin.buffers(), *args, *kwargs.values()]):
            args, kwargs = copy_tensors((args, kwargs))
            observer.observe(twin, args, kwargs, DISABLED if is_disabled() else "its module is not fused")
    return observer


def _sharded_class() -> Any:
    return getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())


def is_sharded(model: nn.Module) -> bool:
    return any(isinstance(module, _sharded_class()) for module in model.modules())


def require_weights(caller: str, model: nn.Module) -> None:
    """Refuses a model whose copy would not compute in Python, with all its weights."""
    if is_sharded(model):
        raise _core.Error(f"{caller}: the model is sharded; load its full state_dict into a plain one")
    if isinstance(model, torch.jit.ScriptModule):
        raise _core.Error(f"{caller}: the model is TorchScript; pass the module that it was made from")
    if name := next((name for name, weight in model.named_parameters() if weight.is_meta), None):
        raise _core.Error(f"{caller}: {name} is on the meta device; load the model's weights first")


def forward_parameters(model: nn.Module) -> list[inspect.Parameter]:
    """Those of the model behind PyTorch's wrappers, whose own forwards take anything."""
    if isinstance(model, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
        return forward_parameters(model.module)
    if (original := _torch.compiled_original(model)) is not None:
        return forward_parameters(original)
    return list(inspect.signature(model.forward).parameters.values())


def _fuse_if_new(model: nn.Module) -> None:
    if not any(map(is_fused, model.modules())):
        fuse(model)


@contextmanager
def a_copy(model: nn.Module) -> Iterator[nn.Module]:
    twin, backup = copy_module(model), Backup(_behind_closures(model))
    _fuse_if_new(twin)
    try:
        yield twin
    finally:
        backup.restore()
        unfuse(twin)  # Without its regions, the copy need not wait for the garbage collector.


@contextmanager
def _itself(model: nn.Module) -> Iterator[nn.Module]:
    """FSDP allows no copy, so the model runs, and then gets back its buffers and attributes."""
    backup, states = Backup(model.modules()), [(module, dict(vars(module))) for module in model.modules()]
    _fuse_if_new(model)
    try:
        yield model
    finally:
        for module, state in states:
            if isinstance(module, _sharded_class()):
                module.reshard()
            vars(module).clear()
            vars(module).update(state)
        backup.restore()


class _Detaching(TorchFunctionMode):
    """`deepcopy` rejects a computed tensor, such as a pruned weight or an activation that a model has kept."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone().requires_grad_().clone()
        return func(*args, **(kwargs or {}))


def copy_module(model: nn.Module) -> nn.Module:
    """The copy runs without `torch.compile`, and shares the process groups."""
    attributes = [value for module in model.modules() for value in vars(module).values()]
    with _Detaching():
        twin = copy.deepcopy(model, {id(x): x for x in attributes if isinstance(x, torch.distributed.ProcessGroup)})
    originals = dict(model.named_modules())
    for path, module in twin.named_modules():
        if (original := _torch.compiled_original(module)) is not None:
            vars(module)["forward"] = original.__call__
        elif path in originals and (region := region_of(originals[path])) and not region_of(module):
            set_region(module, region.for_copy(module))  # A GraphModule's copy has lost it.
    return twin


def _behind_closures(model: nn.Module) -> Iterator[nn.Module]:
    """A copy shares a function that has replaced a forward, and through it calls the original's modules."""
    for module in model.modules():
        region = region_of(module)
        forwards = vars(module).get("forward"), region and region.inner
        if FunctionType in map(type, forwards) and _torch.compiled_original(module) is None:
            yield from module.modules()


def copy_tensors(values: Any) -> Any:
    """Keeps the tensors' strides and alignment, and which of them share memory. These decide a plan."""
    memo: dict[int, Any] = {}

    def duplicate(value: Any) -> Any:
        if type(value) not in (Tensor, nn.Parameter):
            return value
        if id(value) not in memo:
            twin = copy.deepcopy(value.detach(), memo).requires_grad_(value.requires_grad)
            memo[id(value)] = twin if value.is_leaf else twin.clone()
        return memo[id(value)]

    return map_leaves(duplicate, values)


def same_random_numbers(values: Iterable[object]) -> AbstractContextManager[None]:
    """Restores PyTorch's generators for the CPU and for the GPUs of these tensors."""
    gpus = {value.device.index for value in values if isinstance(value, Tensor) and value.is_cuda}
    forked: AbstractContextManager[None] = torch.random.fork_rng(sorted(gpus))
    return forked
