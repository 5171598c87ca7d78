"""Depthwise convolutions and their gradients."""

import functools

import pytest
import torch
from torch import bfloat16, float16, float32

from fuzzing.choices import tile_rank
from support import Case, Window, layers
from support.marks import named, sanitized

line, square, cube = (functools.partial(Window.square, axes=axes) for axes in (1, 2, 3))


def check(case):
    """Returns the depthwise kernels' names."""
    names = [step["name"] for step in case.check().steps()]
    own = [name for name in names if "depthwise" in name]
    assert case.target == "cpu" or (own and not any("portable" in name for name in names)), names
    return own


@pytest.mark.parametrize(
    ("shape", "window", "dtype"),
    named(
        three=sanitized((3, 14, 14, 72), square(3), bfloat16),
        three_ragged=((2, 9, 11, 200), square(3), float16),
        three_stride_2=((3, 14, 28, 24), square(3, 2), bfloat16),
        three_stride_2_odd=sanitized((2, 13, 9, 16), square(3, 2), float16),
        five=((5, 7, 7, 136), square(5), bfloat16),
        five_stride_2=((2, 15, 14, 40), square(5, 2), float16),
        seven=sanitized((2, 14, 14, 96), square(7), bfloat16),
        one_pixel=((3, 1, 1, 8), square(5), bfloat16),
        point=((2, 5, 6, 24), square(1), bfloat16),
        point_stride_3=((2, 7, 8, 8), square(1, 3), float16),
        unpadded=((2, 10, 9, 8), square(4, 2, 0), bfloat16),
        padded_beyond_the_window=((2, 5, 4, 8), square(2, 1, 3), bfloat16),
        dilated=((2, 13, 17, 16), square(3, dilation=2), bfloat16),
        dilated_far=((2, 29, 31, 8), square(3, dilation=12), float16),
        uneven=((2, 13, 12, 6), Window((2, 3), (3, 2), (2, 3), (2, 0), (0, 4)), bfloat16),
        large=((2, 15, 16, 8), square(13), bfloat16),
        odd_channels=((2, 9, 8, 35), square(3), float16),
        fp32=((2, 9, 14, 12), square(3, 2), float32),
        line=((3, 150, 24), line(31), bfloat16),
        line_causal=((2, 45, 16), Window((4,), (1,), (3,), (9,), (0,)), float16),
        line_stride_5=((2, 61, 8), line(10, 5), bfloat16),
        cube=sanitized((2, 4, 5, 7, 24), cube(3), bfloat16),
        cube_stride_2=((2, 5, 6, 7, 8), cube(3, 2), float16),
        cube_uneven=((2, 8, 6, 5, 4), Window((2, 3, 2), (3, 2, 1), (2, 1, 3), (2, 0, 1), (0, 1, 2)), bfloat16),
    ),
)
def test_window(device, shape, window, dtype):
    case = Case(device, dtype)
    case.train(layers.depthwise("w", case.integers("x", shape), window))
    check(case)


@pytest.mark.parametrize(("inputs", "outputs"), named(multiplier=sanitized(1, 3), divider=(2, 1)))
@pytest.mark.parametrize("is_transposed", [False, True])
def test_several_channels_on_one_side(device, inputs, outputs, is_transposed):
    case, groups, window = Case(device, bfloat16), 12, square(3, 2)
    x = case.integers("x", (2, 7, 6, groups * inputs))
    if is_transposed:
        w = case.integers("w", (groups * inputs, 3, 3, outputs))
        case.train(x.dgrad(w, window, [2, 14, 11, groups * outputs], groups))
    else:
        case.train(x.conv(case.integers("w", (groups * outputs, 3, 3, inputs)), window, groups))
    check(case)


@pytest.mark.parametrize(
    ("groups", "inputs", "outputs", "window", "dtype"),
    named(
        tf32=sanitized(10, 4, 4, square(3), float32),
        widening=(3, 8, 16, square(3, 2), float32),
        odd=(3, 5, 3, square(3, dilation=2), float16),
        cube=(4, 4, 2, cube(3), bfloat16),
    ),
)
def test_narrow_groups_that_the_grouped_skeleton_does_not_take(device, groups, inputs, outputs, window, dtype):
    case = Case(device, dtype, tf32=dtype == float32)
    x = case.integers("x", (2, *(5, 9, 10)[-len(window.size) :], groups * inputs))
    case.train(layers.conv("w", x, groups * outputs, window, groups=groups).relu())
    check(case)


@pytest.mark.parametrize("layout", ["planar", "sliced", "misaligned"])
def test_layout(device, layout):
    case = Case(device, float16)
    y = layers.depthwise("w", case.integers("x", (2, 9, 10, 24), layout=layout), square(3))
    case.output(
        layout="dense" if layout == "misaligned" else layout, z=y + case.integers("residual", y.shape, layout=layout)
    )
    case.train(y, case.inputs[:2], layout)
    check(case)


def test_a_cropped_operand(device):
    case = Case(device, bfloat16)
    case.train(layers.depthwise("w", case.integers("x", (2, 9, 12, 16)).slice(2, 2, 11), square(3)))
    check(case)


@pytest.mark.parametrize(
    ("shape", "window"),
    named(
        three=sanitized((3, 14, 14, 72), square(3)),
        five=((2, 13, 9, 24), square(5, 2)),
        full=((40, 56, 56, 144), square(3)),
    ),
)
def test_between_norms(device, shape, window):
    """Forward takes statistics, and backward a mask and a norm's sums."""
    case = Case(device, bfloat16)
    shape = (case.batch(shape[0]), *shape[1:])
    x = layers.add_relu("residual", layers.norm("before", case.integers("x", shape)))
    case.train(layers.norm("after", layers.depthwise("w", x, window)))
    check(case)


@pytest.mark.parametrize("window", [square(3), square(3, 2), square(5)], ids=["3", "3_stride_2", "5"])
@pytest.mark.parametrize("side", [28, pytest.param(27, marks=pytest.mark.sanitize)])
def test_a_prologue_leaves_the_padding_zero(device, side, window):
    """It has a value for each image, as behind squeeze-and-excite, and a constant that would show in the padding."""
    case = Case(device, bfloat16)
    x = case.integers("x", (case.batch(64), side, side, 96))
    w = case.integers("w", (96, *window.size, 1))
    y = x.conv(w, window, 96)
    gate, pooled = (case.integers(name, (y.shape[0], 1, 1, 96)) for name in ("gate", "pooled"))
    case.output(y=y)
    case.backward([y], [case.integers("dy", y.shape) * gate + pooled + 1.0], [x, w])
    kernels = [step["ops"] for step in case.check().steps() if "depthwise" in step["name"]]
    assert device == "cpu" or {"dgrad", "wgrad", "mul"} <= set(kernels[-1]), kernels


def test_statistics_of_a_large_mean(device):
    case = Case(device, float16)
    y = layers.depthwise("w", case.integers("x", (4, 14, 14, 16)), square(3)) + 1000.0
    case.output(y=layers.norm("norm", y))
    check(case)


def test_nan_and_inf_stay_in_their_windows(device):
    case = Case(device, float16)
    x = case.randint((3, 7, 7, 8))
    x[0, 6, 6, 0], x[1, 0, 0, 1], x[2, 3, 4, 2] = torch.nan, torch.inf, -torch.inf
    w = case.input("w", case.randint((8, 3, 3, 1)).abs() + 1)
    case.output(y=case.input("x", x).conv(w, square(3), 8))
    check(case)


@pytest.mark.parametrize("rank", range(1, 12, 2))
@pytest.mark.parametrize("stride", [1, 2])
def test_other_tiles(device, stride, rank):
    case = Case(device, bfloat16)
    case.train(layers.depthwise("w", case.integers("x", (3, 11, 16, 40)), square(3, stride)))
    with tile_rank(rank):
        check(case)
