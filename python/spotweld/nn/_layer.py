"""How a layer, or a function, gets to the engine. Each is written in plain PyTorch, and traced as `fuse` would."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from spotweld import _torch
from spotweld._fuse.region import LayerRegion, region_of, set_region
from spotweld._fuse.tracing.recorder import is_recording

if TYPE_CHECKING:
    from typing_extensions import Self

_MAX_FUNCTIONS = 256


class Layer(nn.Module):
    """A module that fuses itself. Its forward must not ask for sizes, or each new size would be traced anew."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        vars(self)["forward"] = LayerRegion(self, {})

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        if region := region_of(self):
            set_region(twin, region.for_copy(twin))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A process group cannot be copied, so the copy shares it."""
        memo.update({id(value): value for value in vars(self).values() if isinstance(value, ProcessGroup)})
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo), **{_torch.COMPILED_CALL: None})
        return twin

    def _replicate_for_data_parallel(self) -> Any:
        """A replica lasts for one call, which would not repay a plan."""
        replica = super()._replicate_for_data_parallel()  # type: ignore[no-untyped-call]
        vars(replica).pop("forward", None)
        return replica


class _Function(Layer):
    """The module that a function needs in order to have a region."""

    def __init__(self, formula: Callable[..., Tensor]) -> None:
        super().__init__()
        self.formula = formula

    def forward(self, *args: Any) -> Tensor:
        return self.formula(*args)


def call_fused(formula: Callable[..., Tensor], *args: Any) -> Tensor:
    """Calls a function of tensors and constants as if it were a layer."""
    if torch.compiler.is_compiling() or is_recording():
        return formula(*args)
    return _layer_for(formula, *[arg.shape if isinstance(arg, Tensor) else arg for arg in args]).forward(*args)


@functools.lru_cache(_MAX_FUNCTIONS)
def _layer_for(formula: Callable[..., Tensor], *_signature: object) -> _Function:
    """One function may serve every layer of a model, which is more than one region has room for."""
    return _Function(formula)
