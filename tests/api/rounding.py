"""Compares an output with an unrounded fp64 reference."""

import torch
from torch import Tensor

from support.compare import mismatches


def round_to(x: Tensor, dtype: torch.dtype) -> Tensor:
    """What docs/ops.md says a cast gives, as fp64."""
    if dtype == torch.bool:
        return (x != 0).double()
    if not dtype.is_floating_point:
        return x.nan_to_num(0).round().clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    if dtype.itemsize == 1:
        x = x.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return x.to(dtype).double()


def check(name: str, got: Tensor, want: Tensor, error: Tensor | float = 0) -> None:
    """Each element must be the rounding of some number within `error` of the reference."""
    assert got.shape == want.shape, name
    want = want.double()
    error = torch.where(want.isfinite(), torch.as_tensor(error, dtype=want.dtype, device=want.device), 0)
    report = mismatches(name, got, want, round_to(want - error, got.dtype), round_to(want + error, got.dtype))
    assert report is None, report
