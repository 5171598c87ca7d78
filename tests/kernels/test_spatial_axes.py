"""Windows of one axis and of three. test_contractions.py, test_pooling.py and test_resampling.py have those of two."""

import functools

import pytest
import torch
from torch import bfloat16, float16, float32, float64, int8

from support import Case, Window
from support.marks import named, sanitized
from support.oracle import SAMPLING_MODES

line, cube = (functools.partial(Window.square, axes=axes) for axes in (1, 3))
UNEVEN = Window((2, 3, 2), (3, 2, 1), (2, 1, 3), (2, 0, 1), (0, 1, 2))


def check_conv(case, shape, filters, window, layout="dense"):
    """Returns the kernels' names."""
    x = case.integers("x", shape, layout=layout)
    case.train(x.conv(case.integers("w", (filters, *window.size, shape[-1]), layout=layout), window), layout=layout)
    return [step["name"] for step in case.check().steps()]


@pytest.mark.parametrize(
    ("shape", "filters", "window", "dtype"),
    named(
        line_point=((3, 37, 24), 72, line(1), bfloat16),
        line_stride_2_point=((3, 37, 24), 16, line(1, 2), float16),
        line_three=((3, 150, 64), 64, line(3), bfloat16),
        line_one_pixel=((2, 1, 16), 8, line(7), float16),
        line_causal=((2, 45, 24), 35, Window((5,), (1,), (3,), (12,), (0,)), float16),
        line_far=sanitized((2, 1100, 16), 24, line(3, dilation=512), bfloat16),
        line_stride_8=((2, 130, 24), 16, line(16, 8, 4), bfloat16),
        line_waveform=((2, 301, 1), 24, line(15, 2), float16),
        line_fp32=((2, 33, 7), 9, line(4, 3, 2, 2), float32),
        cube_point=((2, 3, 5, 7, 24), 72, cube(1), bfloat16),
        cube_stride_2_point=((2, 5, 4, 7, 16), 24, cube(1, 2), float16),
        cube_three=((2, 4, 5, 7, 24), 72, cube(3), bfloat16),
        cube_one_slice=((3, 1, 5, 4, 16), 16, cube(3), float16),
        cube_odd=((2, 3, 4, 5, 35), 7, cube(3), float16),
        cube_stride_2=sanitized((2, 5, 6, 7, 24), 16, cube(3, 2), float16),
        cube_doubling=((2, 4, 6, 4, 16), 24, cube(2, 2, 0), bfloat16),
        cube_flat=((2, 3, 6, 7, 16), 16, Window((1, 3, 3), (1, 2, 2), (1, 1, 1), (0, 1, 1), (0, 1, 1)), bfloat16),
        cube_causal=((2, 4, 3, 5, 16), 16, Window((3, 1, 1), (2, 1, 1), (1, 1, 1), (2, 0, 0), (0, 0, 0)), bfloat16),
        cube_stem=((2, 4, 11, 13, 3), 24, Window((3, 7, 7), (1, 2, 2), (1, 1, 1), (1, 3, 3), (1, 3, 3)), bfloat16),
        cube_scan=((2, 6, 5, 7, 1), 16, cube(3, 2), float16),
        cube_uneven=((2, 8, 6, 5, 24), 8, UNEVEN, bfloat16),
        cube_fp32=sanitized((2, 8, 6, 5, 7), 9, UNEVEN, float32),
        cube_fp64=((2, 4, 3, 5, 3), 5, cube(3, 2), float64),
    ),
)
def test_conv(device, shape, filters, window, dtype):
    check_conv(Case(device, dtype), shape, filters, window)


@pytest.mark.parametrize(
    ("shape", "window"), named(line=((37, 3000, 64), line(3)), cube=sanitized((37, 3, 10, 56, 64), cube(3)))
)
def test_halo(device, shape, window):
    case = Case(device, bfloat16)
    names = check_conv(case, (case.batch(shape[0]), *shape[1:]), 64, window)
    assert any("_halo" in name for name in names) or not case.is_hopper


def test_a_volumes_window_beyond_tma(device):
    window = Window((3, 1, 1), (1, 1, 1), (8, 1, 1), (8, 0, 0), (8, 0, 0))
    names = check_conv(Case(device, bfloat16), (2, 18, 2, 3, 16), 8, window)
    assert device == "cpu" or any("_mma_" in name for name in names)


@pytest.mark.parametrize("layout", ["planar", "sliced", "misaligned", "expanded"])
@pytest.mark.parametrize("dtype", [bfloat16, float32], ids=str)
def test_operand_layouts(device, layout, dtype):
    check_conv(Case(device, dtype), (2, 3, 4, 5, 16), 24, cube(3), layout)


@pytest.mark.parametrize("shape", [(2, 21, 16), (2, 3, 4, 5, 16)], ids=str)
def test_a_sum_of_two_before_a_norm(device, shape):
    case, axes = Case(device, bfloat16), len(shape) - 2
    x = case.integers("x", shape)
    skip, branch = (
        x.conv(case.integers(f"w{size}", (24, *[size] * axes, 16)), Window.square(size, axes=axes)) for size in (1, 3)
    )
    case.train((skip + branch).batch_norm(None, None)[0])
    assert ["conv", "conv"] in [step["ops"][:2] for step in case.check().steps()]


def test_groups(device):
    case = Case(device, float32)
    case.train(case.integers("x", (2, 4, 3, 5, 6)).conv(case.integers("w", (4, 3, 3, 3, 3)), cube(3, 2), groups=2))
    case.check()


def test_int8(device):
    case = Case(device, int8)
    case.output(y=case.integers("x", (2, 4, 3, 5, 32)).conv(case.integers("w", (16, 3, 3, 3, 32)), cube(3)))
    case.check()


def test_nan_stays_in_its_volume(device):
    case = Case(device, float16)
    x = case.randint((2, 4, 3, 20, 16))
    x[0, 3, 2, 19, 0] = torch.nan
    case.output(y=case.input("x", x).conv(case.integers("w", (16, 3, 3, 3, 16)), cube(3)))
    case.check()


@pytest.mark.parametrize("kind", ["max_pool", "avg_pool"])
@pytest.mark.parametrize(
    ("shape", "window", "ceil_mode"),
    named(
        line=((3, 21, 16), line(4, 2, 2), True),
        halving=((2, 5, 6, 7, 16), cube(2, 2, 0), False),
        overlapping=sanitized((2, 6, 5, 7, 8), cube(3, 2), True),
        uneven=((2, 7, 4, 9, 3), Window((3, 1, 4), (1, 2, 3), (1, 1, 1), (1, 0, 2), (1, 0, 2)), False),
    ),
)
def test_pooling(device, kind, shape, window, ceil_mode):
    case = Case(device, bfloat16)
    case.train(getattr(case.integers("x", shape), kind)(window, ceil_mode))
    case.check()


def test_a_window_of_minus_infinity_chooses_a_real_tap(device):
    case = Case(device, float32)
    case.train(case.input("x", torch.full((2, 3, 3, 3, 8), -torch.inf)).max_pool(cube(3, 2)))
    case.check()


@pytest.mark.parametrize("mode", SAMPLING_MODES)
@pytest.mark.parametrize(("shape", "size"), [((2, 9, 8), (13,)), ((2, 3, 7, 4, 8), (5, 4, 7))], ids=str)
def test_interpolation(device, mode, shape, size):
    case = Case(device, float32)
    case.train(case.normal("x", shape).interpolate(size, mode))
    case.check()


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize(("shape", "factors"), [((2, 9, 16), (2,)), ((2, 2, 3, 4, 16), (2, 1, 2))], ids=str)
def test_upsampling_before_a_convolution(device, size, shape, factors):
    case, axes = Case(device, bfloat16), len(factors)
    w = case.integers("w", (16, *[size] * axes, 16))
    case.train(case.integers("x", shape).upsample(*factors).conv(w, Window.square(size, axes=axes)))
    case.check({"fold_upsampling": True})
