"""What 8 bits do to a tensor, in PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor

_BINS = 1 << 15  # One for each magnitude of bf16, so that no range need be known beforehand.
_INFINITY = 0x7F80
_CANDIDATES = 768  # Of a limit: 6 binades below the largest value.
_HEADROOM = 2
_LIMITS = 2.0**-64, 2.0**64


def top_of(dtype: torch.dtype) -> float:
    return (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype).max


def rounded(x: Tensor, limit: Tensor | float, dtype: torch.dtype) -> Tensor:
    top = top_of(dtype)
    scaled = (x * (top / limit)).clamp_(-top, top)
    return (scaled.to(dtype).to(x.dtype) if dtype.is_floating_point else scaled.round_()).mul_(limit / top)


def rounded_filter(w: Tensor, output_axis: int, dtype: torch.dtype) -> Tensor:
    peaks = w.abs().amax([axis for axis in range(w.dim()) if axis != output_axis], keepdim=True)
    return rounded(w, peaks.clamp_min(_LIMITS[0]), dtype)


class Histogram:
    """Of magnitudes."""

    def __init__(self) -> None:
        self._counts = torch.zeros(_BINS, dtype=torch.int64, device="cpu")

    def add(self, x: Tensor) -> None:
        bins = x.bfloat16().view(torch.int16) & (_BINS - 1)
        self._counts += bins.flatten().bincount(minlength=_BINS).cpu()

    @property
    def is_finite(self) -> bool:
        return not self._counts[_INFINITY:].any()

    @property
    def has_any(self) -> bool:
        """Other than zeros."""
        return bool(self._counts[1:].any())

    def limit(self, dtype: torch.dtype) -> float | None:
        """None if all values are zero, or too large or too small for a scale."""
        bins = self._counts.nonzero().flatten()
        values = bins.short().view(torch.bfloat16).double()
        if not (len(bins) and _LIMITS[0] <= (peak := values[-1].item()) <= _LIMITS[1] / _HEADROOM):
            return None
        if dtype.is_floating_point:
            return peak * _HEADROOM  # That costs it no digit.
        limits = values[-_CANDIDATES:, None]
        limits = limits[limits[:, 0] >= _LIMITS[0]]
        errors = (rounded(values, limits, dtype) - values).square() @ self._counts[bins].double()
        # Rounding errors cancel from layer to layer, but each clips the same values. So only outliers are cut.
        return min(peak, _HEADROOM * limits[errors.argmin()].item())
