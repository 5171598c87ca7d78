"""`fuse` and `unfuse`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TypeVar

import torch
from torch import Tensor, nn

from spotweld import _core, _torch
from spotweld._fuse import calibration
from spotweld._fuse.inspection.first_call import FirstCall
from spotweld._fuse.modes import is_disabled
from spotweld._fuse.program import is_within, join
from spotweld._fuse.region import LayerRegion, Region, is_patched, region_of, set_region
from spotweld._fuse.strict import StrictRegion

Model = TypeVar("Model", bound=nn.Module)


def fuse(
    model: Model, *, strict: bool = False, exclude: Iterable[str] = (), rewrites: Mapping[str, bool] | None = None
) -> Model:
    """Makes `model` run on fused kernels, in place, and returns it. Its modules and parameters stay as they are.

    With `strict`, a call raises if a convolution or a norm stays in PyTorch. `exclude` names submodules to leave to
    PyTorch. `rewrites` turns the planner's rewrites off (False) or forces them wherever they are valid (True).
    """
    require_module("fuse", model)
    rewrites = _checked(rewrites or {})
    excluded = submodules("fuse", model, exclude)
    if not is_disabled():
        _install(model, list(model.modules()), StrictRegion if strict else Region, rewrites, excluded)
    return model


def unfuse(model: Model) -> Model:
    """Undoes `fuse` and `quantize`, in place, and returns the model."""
    require_module("unfuse", model)
    calibration.forget(model)
    for module in model.modules():
        _remove_region(module)
    return model


def fuse_rest(model: nn.Module) -> None:
    """Fuses what `fuse` has not seen. The other parts, such as the model inside a wrapper, keep their options."""
    if is_fused(model) or is_disabled():
        return
    rewrites = next((part.rewrites for part in map(region_of, model.modules()) if part), {})
    rest = [module for module in model.modules() if not is_fused(module)]
    _install(model, rest, Region, rewrites, excluded_modules(model))


def is_fused(module: nn.Module) -> bool:
    """By `fuse`, and not as a layer that fuses itself."""
    return not isinstance(region_of(module), LayerRegion | None)


def excluded_modules(model: nn.Module) -> set[nn.Module]:
    """Those that `fuse` was told to leave to PyTorch, in any part of the model."""
    paths = {join(path, below) for path, module in model.named_modules() for below in _exclusions(module)}
    return {module for path, module in model.named_modules(remove_duplicate=False) if is_within(path, paths)}


def _exclusions(module: nn.Module) -> tuple[str, ...]:
    return region.exclude if (region := region_of(module)) else ()


def require_module(caller: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{caller}: expected a torch.nn.Module, got {type(model).__name__}")


def _install(
    model: nn.Module, modules: list[nn.Module], kind: type[Region], rewrites: dict[str, bool], excluded: set[nn.Module]
) -> None:
    _align(module for module in modules if module not in excluded)
    first_call = FirstCall()
    for module in modules:
        if module in excluded:
            _remove_region(module)
        elif _takes_region(module, is_root=module is model):
            below = module.named_modules(remove_duplicate=False) if excluded else ()
            region = kind(module, rewrites, tuple(path for path, child in below if child in excluded), _inner(module))
            region.first_call = first_call
            set_region(module, region)


def _takes_region(module: nn.Module, is_root: bool) -> bool:
    """A parent follows a forward that someone has replaced. The root has none, so its region wraps that forward."""
    if isinstance(module, torch.jit.ScriptModule):
        return False
    if is_patched(module) and not region_of(module):
        is_compiled = _torch.compiled_original(module) is not None or _torch.is_compiled_function(module.forward)
        return is_root and not is_compiled
    holds_anything = _torch.children(module) or _torch.parameters(module) or _torch.buffers(module)
    return bool(is_root or holds_anything) and (
        type(module).forward is not nn.Module.forward or bool(region_of(module))
    )


def _inner(module: nn.Module) -> object:
    if region := region_of(module):
        return region.inner
    return module.forward if is_patched(module) else None


def _remove_region(module: nn.Module) -> None:
    if region_of(module):
        set_region(module, None)


def _align(modules: Iterable[nn.Module]) -> None:
    """Weights that are mapped from a file may start at any byte. PyTorch gets by with that, but a plan does not."""
    moved: dict[tuple[int, int], torch.UntypedStorage] = {}
    for tensor in [x for module in modules for x in (*module.parameters(False), *module.buffers(False))]:
        plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
        if plain and tensor.data_ptr() % tensor.element_size():
            storage = tensor.untyped_storage()
            key = storage.data_ptr(), storage.nbytes()
            if key not in moved:
                moved[key] = storage.clone()  # type: ignore[no-untyped-call]
            tensor.data = tensor.new_empty(0).set_(moved[key], tensor.storage_offset(), tensor.shape, tensor.stride())


def _checked(rewrites: Mapping[str, bool]) -> dict[str, bool]:
    if not isinstance(rewrites, Mapping):
        raise TypeError(f"fuse: rewrites must map names to True or False, got {rewrites!r}")
    for name, switch in rewrites.items():
        if name not in _core.rewrite_names():
            raise _core.Error(f"fuse: there is no rewrite {name!r}; there are {', '.join(_core.rewrite_names())}")
        if not isinstance(switch, bool):
            raise TypeError(f"fuse: the rewrite {name!r} must be True or False, got {switch!r}")
    return dict(rewrites)


def submodules(caller: str, model: nn.Module, names: Iterable[str]) -> set[nn.Module]:
    """The named submodules, and all of theirs."""
    if isinstance(names, str):
        raise TypeError(f"{caller}: exclude takes a list of names, such as [{names!r}]")
    found: set[nn.Module] = set()
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"{caller}: exclude takes the names of submodules, got a {type(name).__name__}")
        try:
            found.update(model.get_submodule(name).modules())
        except AttributeError as error:
            raise _core.Error(f"{caller}: cannot exclude {name!r}: {error}") from None
    return found
