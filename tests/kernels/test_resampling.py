"""Interpolation and its gradient."""

import pytest
import torch
from torch import bfloat16, float16, float32, float64

from support import Case, Window, layers
from support.marks import named, sanitized

Shape = tuple[int, ...]


def check(case: Case, count: int = 2) -> list[dict]:
    steps = case.check().steps()
    assert sum("resample" in step["name"] for step in steps) == count
    return steps


@pytest.mark.parametrize(
    ("shape", "size", "mode", "dtype"),
    named(
        doubling=sanitized((2, 14, 9, 64), (28, 18), "bilinear", bfloat16),
        quadrupling=((2, 7, 9, 520), (28, 36), "corners", float16),
        ragged=((3, 13, 9, 35), (29, 15), "corners", float16),
        shrinking=((2, 23, 17, 24), (5, 8), "bilinear", float32),
        one_axis=((2, 6, 5, 8), (6, 13), "bilinear", bfloat16),
        one_row=((2, 1, 5, 8), (7, 1), "corners", bfloat16),
        double=((2, 5, 7, 8), (11, 16), "bilinear", float64),
        nearest=((2, 13, 10, 24), (25, 7), "nearest", bfloat16),
        nearest_exact=((2, 13, 10, 3), (6, 25), "nearest-exact", float32),
        area=sanitized((2, 13, 10, 24), (5, 7), "area", float16),
        area_up=((2, 3, 5, 7), (8, 7), "area", float64),
        many_images=((70_000, 2, 3, 8), (3, 4), "bilinear", bfloat16),
        large=((20, 48, 48, 64), (96, 96), "bilinear", bfloat16),
    ),
)
def test_interpolate(device: str, shape: Shape, size: tuple[int, int], mode: str, dtype: torch.dtype) -> None:
    case = Case(device, dtype)
    case.train(case.integers("x", (case.batch(shape[0]), *shape[1:])).interpolate(size, mode))
    check(case)


@pytest.mark.parametrize(
    ("shape", "size", "mode", "count"),
    named(pyramid_down=((2, 60, 61, 16), (2, 3), "area", 4), pyramid_up=((2, 2, 3, 16), (60, 61), "corners", 3)),
)
def test_long_spans_take_a_pass_for_each_axis(device: str, shape: Shape, size: tuple, mode: str, count: int) -> None:
    case = Case(device, bfloat16)
    case.train(case.integers("x", shape).interpolate(size, mode))
    check(case, count)


@pytest.mark.parametrize("layout", ["sliced", "planar", "misaligned"])
def test_layouts(device: str, layout: str) -> None:
    case = Case(device, float16)
    case.train(case.integers("x", (2, 5, 6, 16), layout=layout).interpolate((9, 12), "bilinear"), layout=layout)
    check(case)


def test_rows_at_a_pitch_are_read_in_place(device: str) -> None:
    case = Case(device, bfloat16)
    y = case.integers("x", (2, 5, 6, 40)).pad([0, 0, 0, -8], [0, 0, 0, -16]).interpolate((10, 12), "bilinear")
    case.output(y=y)
    assert len(check(case, 1)) == 1


@pytest.mark.parametrize(
    ("mode", "has_residual"),
    named(norm=sanitized("bilinear", False), residual=("corners", True), area=("area", True)),
)
def test_epilogues_on_both_sides(device: str, mode: str, has_residual: bool) -> None:
    case = Case(device, bfloat16)
    y = layers.norm("before", case.integers("x", (3, 9, 7, 24))).relu().interpolate((17, 15), mode)
    y = y + case.integers("skip", y.shape) if has_residual else y
    case.train(layers.norm("after", y))
    check(case)


def test_fp32_between_16_bit_layers_is_never_stored(device: str) -> None:
    """As under autocast."""
    case = Case(device, bfloat16)
    y = case.integers("x", (2, 8, 8, 64)).cast(float32).interpolate((16, 16), "bilinear").cast(bfloat16)
    case.train(layers.conv("w", y, 64, Window()))
    moved = [step["bytes"] for step in check(case) if "resample" in step["name"]]
    assert moved == [2 * 2 * 64 * (8 * 8 + 16 * 16)] * 2
