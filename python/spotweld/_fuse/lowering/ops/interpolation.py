"""Resizing images."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from ctypes import c_float
from itertools import zip_longest

import torch
from torch.nn import functional

from spotweld import _torch
from spotweld._fuse.lowering.builder import HALVES, Builder, Value
from spotweld._fuse.lowering.ops.common import Integers, each, lowers, require, require_float, require_number
from spotweld._fuse.lowering.ops.formats import IMAGE, image_format
from spotweld._fuse.lowering.ops.pooling import adaptive_avg_pool

_OPERATORS = {"nearest": "upsample_nearest", "nearest-exact": "_upsample_nearest_exact"}
_AMBIGUOUS = "PyTorch's kernels differ in the pixels that they choose at this scale"


@lowers(functional.interpolate)
def interpolate(
    b: Builder,
    input: Value,
    size: Integers | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Value:
    require_float(input, 3, 4, 5)
    axes = input.rank - 2
    linear = ("linear", "bilinear", "trilinear")[axes - 1]
    require(mode in (*_OPERATORS, linear, "area"), f"its mode is {mode}")
    require(not antialias, "it has antialiasing")
    require(align_corners is None or (mode == linear and type(align_corners) is bool))
    sizes, factors = _sizes(input, size, scale_factor, bool(recompute_scale_factor))
    if mode == "area":
        return adaptive_avg_pool(axes, b, input, sizes)

    operator = f"aten::{_OPERATORS.get(mode, f'upsample_{linear}')}{axes}d"
    widens = bool(b.autocast) and input.dtype in HALVES and _torch.autocasts(operator, b.device.type)
    memory = image_format(input)
    if mode == linear and b.device.type == "cuda" and torch.are_deterministic_algorithms_enabled():
        differs = widens or axes != 2 or (memory == IMAGE and input.shape[1] < 16)  # It may then run a decomposition.
        require(not differs, "deterministic algorithms may change its result's type or strides")
    x = b.cast(input, torch.float32 if widens else input.dtype)
    scales = dict(zip(("depth_factor", "height_factor", "width_factor")[-axes:], factors, strict=False))
    y = b.add("interpolate", x, size=sizes, mode=mode, align_corners=bool(align_corners), **scales)

    for old, new, factor in zip_longest(input.shape[2:], sizes, factors):
        # Some kernels ignore the factor at these sizes.
        is_shortcut = new == old or (new == 2 * old and mode == "nearest")
        require(not is_shortcut or align_corners or factor in (None, new / old), _AMBIGUOUS)
        if b.device.type == "cpu" and mode != linear:
            require(_rounds_alike(old, new, factor, mode == "nearest-exact", input.dtype), _AMBIGUOUS)
    return b.result(y, memory, input)


def _sizes(
    x: Value, size: Integers | None, scale_factor: float | Sequence[float] | None, recomputes: bool
) -> tuple[Sequence[int], Sequence[float]]:
    """The result's sides, and the factors if positions follow those."""
    axes = x.rank - 2
    given = size if scale_factor is None else scale_factor
    require((size is None) != (scale_factor is None) and (not isinstance(given, Sequence) or len(given) == axes))
    if scale_factor is None:
        require(not recomputes)
        return each(size or (), axes), ()
    factors = scale_factor if isinstance(scale_factor, Sequence) else [scale_factor] * axes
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
