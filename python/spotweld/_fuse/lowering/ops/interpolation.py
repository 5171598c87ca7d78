"""Resizing images."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from ctypes import c_float

import torch
from torch.nn import functional

from spotweld import _torch
from spotweld._fuse.lowering.builder import HALVES, Builder, Value
from spotweld._fuse.lowering.ops.common import Pair, lowers, pair, require, require_float, require_number
from spotweld._fuse.lowering.ops.formats import IMAGE, image_format
from spotweld._fuse.lowering.ops.pooling import adaptive_avg_pool2d

_OPERATORS = {
    "nearest": "aten::upsample_nearest2d",
    "nearest-exact": "aten::_upsample_nearest_exact2d",
    "bilinear": "aten::upsample_bilinear2d",
}
_AMBIGUOUS = "PyTorch's kernels differ in the pixels that they choose at this scale"


@lowers(functional.interpolate)
def interpolate(
    b: Builder,
    input: Value,
    size: Pair | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Value:
    require_float(input, 4)
    require(mode in (*_OPERATORS, "area"), f"its mode is {mode}")
    require(not antialias, "it has antialiasing")
    require(align_corners is None or (mode == "bilinear" and type(align_corners) is bool))
    sizes, factors = _sizes(input, size, scale_factor, bool(recompute_scale_factor))
    if mode == "area":
        return adaptive_avg_pool2d(b, input, sizes)

    widens = bool(b.autocast) and input.dtype in HALVES and _torch.autocasts(_OPERATORS[mode], b.device.type)
    memory = image_format(input)
    if mode == "bilinear" and b.device.type == "cuda" and torch.are_deterministic_algorithms_enabled():
        differs = widens or (memory == IMAGE and input.shape[1] < 16)  # Some versions then run a decomposition.
        require(not differs, "deterministic algorithms may change its result's type or strides")
    x = b.cast(input, torch.float32 if widens else input.dtype)
    scales = dict(zip(("height_factor", "width_factor"), factors, strict=False))
    y = b.add("interpolate", x, size=sizes, mode=mode, align_corners=bool(align_corners), **scales)

    for old, new, factor in zip(input.shape[2:], sizes, factors or (None, None), strict=True):
        # Some kernels ignore the factor at these sizes.
        is_shortcut = new == old or (new == 2 * old and mode == "nearest")
        require(not is_shortcut or align_corners or factor in (None, new / old), _AMBIGUOUS)
        if b.device.type == "cpu" and mode != "bilinear":
            require(_rounds_alike(old, new, factor, mode == "nearest-exact", input.dtype), _AMBIGUOUS)
    return b.result(y, memory, input)


def _sizes(
    x: Value, size: Pair | None, scale_factor: float | Sequence[float] | None, recomputes: bool
) -> tuple[Sequence[int], Sequence[float]]:
    """The result's height and width, and the factors if positions follow those."""
    given = size if scale_factor is None else scale_factor
    require((size is None) != (scale_factor is None) and (not isinstance(given, Sequence) or len(given) == 2))
    if scale_factor is None:
        require(not recomputes)
        return pair(size or ()), ()
    factors = scale_factor if isinstance(scale_factor, Sequence) else (scale_factor, scale_factor)
    require_number(*factors)
    require(all(0 < factor < 2**31 for factor in factors))
    sizes = [math.floor(old * factor) for old, factor in zip(x.shape[2:], factors, strict=True)]
    return sizes, () if recomputes else [float(factor) for factor in factors]


@functools.lru_cache(1024)
def _rounds_alike(old: int, new: int, factor: float | None, is_centered: bool, dtype: torch.dtype) -> bool:
    """Whether the CPU's kernel for planar images finds the nearest pixels that all other kernels find.

    It keeps an fp64 image's scale in fp64, and rounds a centered position half a pixel to the left.
    """

    def single(value: float) -> float:
        return c_float(value).value

    scale, half = 1 / factor if factor else old / new, is_centered / 2

    def planar(at: float) -> float:
        return single(scale * at if dtype == torch.float64 else single(single(scale) * at - half) + half)

    return all(int(planar(i + half)) == int(single(single(scale) * (i + half))) for i in range(new))
