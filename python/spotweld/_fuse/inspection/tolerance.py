"""How far a plan's results may be from the exact ones before rounding no longer explains it."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from spotweld._fuse import modes

SLACK = 4  # How many times PyTorch's own rounding error a plan's may be.
_FEW_VALUES = 8  # Of a channel, to tell its spread.


class Trial(NamedTuple):
    """One result: from a plan, from PyTorch in the same types, and from PyTorch in fp64."""

    name: str
    ours: Tensor | None
    theirs: Tensor
    exact: Tensor


def narrowest_eps(tensors: Iterable[Tensor]) -> float:
    """That of the narrowest type in which PyTorch would compute with these."""
    dtypes = {torch.float64}
    for tensor in filter(Tensor.is_floating_point, tensors):
        narrowed = tensor.dtype != torch.float64 and torch.is_autocast_enabled(tensor.device.type)
        dtypes |= {tensor.dtype, torch.get_autocast_dtype(tensor.device.type) if narrowed else tensor.dtype}
        if tensor.is_cuda and tensor.dtype == torch.float32 and any(map(modes.allows_tf32, (True, False))):
            dtypes.add(torch.float16)  # TF32 has as many digits.
    return max(torch.finfo(dtype).eps for dtype in dtypes)


def agree(got: object, want: object) -> bool:
    """For two runs of the same ops, not all of which repeat bit for bit."""
    if not (isinstance(got, Tensor) and isinstance(want, Tensor)):
        return type(got) is type(want) and (got is want or got == want)
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return False
    if not want.is_floating_point() or want.layout != torch.strided:
        return torch.equal(got.to_dense(), want.to_dense())
    return _largest(_error(got, want)) <= math.sqrt(narrowest_eps([want])) * _size(want)


def wrong_value(values: Iterable[Trial], eps: float) -> str | None:
    """Describes the first of which any element is too far off."""
    return next(filter(None, (_wrong_value(value, eps) for value in values)), None)


def _wrong_value(trial: Trial, eps: float) -> str | None:
    if trial.exact.dtype == torch.bool:  # Rounding flips a few comparisons.
        return _fault(trial, _rms, eps**0.25)
    return _fault(trial, _largest, _value_floor(trial, eps))


def _value_floor(trial: Trial, eps: float) -> float:
    """A result of a wider type may have a mean whose digits the narrowest one lacks. Only its spread came that way."""
    size = _size(trial.exact)
    if not size or trial.exact.dim() < 2 or torch.finfo(trial.theirs.dtype).eps >= eps:
        return float(eps**0.5 * size)
    channels = trial.exact.nan_to_num(0, 0, 0).movedim(1 if trial.exact.dim() > 3 else -1, 0).flatten(1)
    spread = _rms(channels - channels.mean(1, keepdim=True)) if channels.shape[1] >= _FEW_VALUES else size
    return float(eps**0.5 * spread + torch.finfo(trial.theirs.dtype).eps ** 0.5 * size)


def wrong_gradient(of_weights: Collection[Trial], of_inputs: Collection[Trial], eps: float) -> str | None:
    """Likewise, but as a whole and more loosely: one ReLU that rounds the other way moves some elements very far."""
    # Some weights, such as a bias before a norm, have no gradient but for rounding, whose size only the others tell.
    noise = eps**0.5 * statistics.median([_size(trial.exact) for trial in of_weights] or [0])
    floors = [(trial, noise * _is_noise(trial)) for trial in of_weights] + [(trial, 0) for trial in of_inputs]
    return next(filter(None, (_fault(t, _rms, eps**0.25 * _size(t.exact) + floor) for t, floor in floors)), None)


def _is_noise(trial: Trial) -> bool:
    """Otherwise PyTorch has some digits of it, however small it is. In fp64 there is nothing to tell by."""
    return trial.theirs.dtype == torch.float64 or 8 * _rms(_error(trial.theirs, trial.exact)) >= _size(trial.exact)


def _fault(trial: Trial, measure: Callable[[Tensor], float], floor: float) -> str | None:
    name, ours, theirs, exact = trial
    if ours is None:
        return f"{name} is missing"
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return f"{name} is {ours.dtype} {tuple(ours.shape)}, not {theirs.dtype} {tuple(theirs.shape)}"
    usual_errors = _error(theirs, exact)
    usable = usual_errors.isfinite()  # Where PyTorch overflows, any value will do.
    error, usual = measure(_error(ours, exact)[usable]), measure(usual_errors[usable])
    if error <= SLACK * usual + floor:
        return None
    return f"{name} is off by {error:.3g} from the result in fp64, and PyTorch's by {usual:.3g}"


def _error(got: Tensor, want: Tensor) -> Tensor:
    """Zero where both hold the same infinity or NaN, and infinite where only one does."""
    got, want = got.detach().double(), want.detach().double()
    same = (got == want) | (got.isnan() & want.isnan())
    return (got - want).abs().nan_to_num(torch.inf, torch.inf).masked_fill(same, 0)


def _size(tensor: Tensor) -> float:
    """What a tolerance is a fraction of. Integers must be exact."""
    return _rms(tensor.nan_to_num(0, 0, 0)) if tensor.is_floating_point() else 0


def _largest(errors: Tensor) -> float:
    return errors.max().item() if errors.numel() else 0


def _rms(values: Tensor) -> float:
    return values.detach().double().square().mean().sqrt().item() if values.numel() else 0
