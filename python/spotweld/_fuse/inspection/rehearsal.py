"""Calls a copy of a model, so that looking at it changes nothing."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from types import FunctionType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from spotweld import _torch
from spotweld._fuse.inspection.backup import Backup
from spotweld._fuse.inspection.observer import Observer
from spotweld._fuse.install import fuse, unfuse
from spotweld._fuse.modes import DISABLED, is_disabled
from spotweld._fuse.program import map_leaves
from spotweld._fuse.region import LayerRegion, region_of, set_region

AnyObserver = TypeVar("AnyObserver", bound=Observer)


def rehearse(
    kind: Callable[[nn.Module], AnyObserver], model: nn.Module, args: Any, kwargs: dict[str, Any]
) -> AnyObserver:
    """Returns the observer that has followed the call. The copy is fused if `fuse` has seen no part of it."""
    twin = copy_module(model)
    if not any(region and not isinstance(region, LayerRegion) for region in map(region_of, twin.modules())):
        fuse(twin)
    observer = kind(twin)
    backup = Backup(_behind_closures(model))
    try:
        with same_random_numbers([*twin.parameters(), *twin.buffers(), *args, *kwargs.values()]):
            args, kwargs = copy_tensors((args, kwargs))
            observer.observe(twin, args, kwargs, DISABLED if is_disabled() else "its module is not fused")
    finally:
        backup.restore()
        unfuse(twin)  # Without its regions, the copy need not wait for the garbage collector.
    return observer


def copy_module(model: nn.Module) -> nn.Module:
    """The copy runs without `torch.compile`."""
    # Pruning and `weight_norm` keep a computed weight in an attribute, which `deepcopy` rejects.
    # It rejects process groups too, which the copy shares.
    kinds = (Tensor, torch.distributed.ProcessGroup)
    attributes = [value for module in model.modules() for value in vars(module).values() if isinstance(value, kinds)]
    twin = copy.deepcopy(model, {id(x): copy_tensors(x) for x in attributes if not getattr(x, "is_leaf", False)})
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
        if isinstance(vars(module).get("forward"), FunctionType) and _torch.compiled_original(module) is None:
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
