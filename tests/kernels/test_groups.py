"""Grouped convolutions and their gradients, on the tensor cores."""

import functools

import pytest
import torch
from torch import bfloat16, float16

from fuzzing.choices import tile_rank
from support import Case, Window, layers, records
from support.case import Value
from support.marks import named, sanitized

line, square = (functools.partial(Window.square, axes=axes) for axes in (1, 2))


def check(case):
    names = [step["name"] for step in case.check().steps()]
    assert case.target == "cpu" or any("grouped" in name for name in names), names


@pytest.mark.parametrize(
    ("pixels", "groups", "inputs", "outputs", "window", "dtype"),
    named(
        of_24=sanitized((3, 14, 14), 3, 24, 24, square(3), bfloat16),
        of_24_stride_2=((2, 15, 18), 5, 24, 24, square(3, 2), float16),
        of_4=sanitized((2, 9, 19), 22, 4, 4, square(3), float16),
        of_4_stride_2=((2, 14, 14), 8, 4, 4, square(3, 2), bfloat16),
        of_2=((2, 6, 7), 12, 2, 2, square(3), bfloat16),
        of_8=((5, 7, 7), 13, 8, 8, square(3), bfloat16),
        of_32_stride_2=sanitized((3, 13, 14), 3, 32, 32, square(3, 2), bfloat16),
        of_56=((2, 7, 9), 2, 56, 56, square(3), float16),
        odd=((2, 8, 9), 8, 3, 5, square(3), bfloat16),
        straddling=((2, 8, 9), 4, 14, 12, square(3), float16),
        widening=((2, 5, 9), 4, 8, 16, square(5), bfloat16),
        point=((2, 9, 11), 3, 40, 16, square(1), float16),
        point_stride_2=((2, 9, 11), 2, 16, 8, square(1, 2), float16),
        dilated=((2, 11, 13), 4, 8, 8, square(3, dilation=2), bfloat16),
        uneven=((2, 13, 12), 2, 8, 16, Window((2, 3), (3, 2), (2, 3), (2, 0), (0, 4)), bfloat16),
        row=((3, 150), 4, 4, 16, line(11, 4), bfloat16),
    ),
)
def test_groups(device, pixels, groups, inputs, outputs, window, dtype):
    case = Case(device, dtype)
    x = case.integers("x", (*pixels, groups * inputs))
    case.train(layers.conv("w", x, groups * outputs, window, groups=groups))
    check(case)


@pytest.mark.parametrize("layout", ["planar", "sliced", "misaligned"])
def test_layout(device, layout):
    case = Case(device, float16)
    y = layers.conv("w", case.integers("x", (2, 9, 10, 32), layout=layout), 32, square(3), groups=4)
    case.output(layout="dense" if layout == "misaligned" else layout, z=y + case.integers("z0", y.shape, layout=layout))
    case.train(y, case.inputs[:2], layout)
    check(case)


@pytest.mark.parametrize(
    ("shape", "groups", "stride"),
    named(ragged=sanitized((3, 13, 9, 72), 3, 2), narrow=((3, 14, 14, 32), 8, 1), full=((40, 28, 28, 216), 9, 1)),
)
def test_between_norms(device, shape, groups, stride):
    case = Case(device, bfloat16)
    x = layers.add_relu("residual", layers.norm("before", case.integers("x", (case.batch(shape[0]), *shape[1:]))))
    case.train(layers.norm("after", layers.conv("w", x, shape[-1], square(3, stride), groups=groups)))
    check(case)


def test_an_epilogue_with_a_mask(device):
    case = Case(device, bfloat16)
    y = layers.conv("w", case.integers("x", (2, 9, 10, 96)), 96, square(3), groups=4)
    case.train(layers.add_relu("residual", y + case.integers("shift", (2, 1, 1, 96))))
    check(case)


@pytest.mark.sanitize
def test_an_epilogue_that_would_only_fit_with_packed_masks(device):
    """The gate's condition is broadcast, and so takes bytes. The ReLU's mask must then follow the kernel's skeleton."""
    case = Case(device, bfloat16)
    x = case.integers("x", (2, 14, 14, 96))
    y = layers.conv("w", x, 96, square(3), groups=8)
    for i in range(16):
        y = y + layers.channel_vector(f"bias{i}", y)
    gate = case.input("gate", case.randint((2, 1, 1, 96), 1).abs())
    is_open = records.pointwise("greater", [gate.core, case.graph.constant(0)])
    gated = records.pointwise("select", [is_open, y.core, case.graph.constant(0)], "bfloat16")
    case.train(layers.add_relu("residual", Value(case, gated, (y * gate).node)) + case.integers("z", y.shape), [x])
    names = [step["name"] for step in case.check(portable=None, may_spill=True).steps()]
    assert not any("grouped_conv" in name for name in names)


@pytest.mark.parametrize("width", [3, 4, 12, 24])
def test_nan_stays_in_its_group(device, width):
    case = Case(device, float16)
    x, w, dy = (case.randint(shape) for shape in ((2, 7, 7, 8 * width), (8 * width, 3, 3, width), (2, 7, 7, 8 * width)))
    x[..., width], w[3 * width : 4 * width], dy[..., 6 * width - 1] = torch.nan, torch.nan, torch.nan
    inputs = [case.input("x", x), case.input("w", w)]
    y = inputs[0].conv(inputs[1], square(3), 8)
    case.output(y=y)
    case.backward([y], [case.input("dy", dy)], inputs)
    assert all(
        0 < node.ball.value.isnan().double().mean() <= 0.25 for node in case.expected.values() if device != "sm_90"
    )
    check(case)


@pytest.mark.parametrize("rank", range(1, 12, 2))
@pytest.mark.parametrize("stride", [1, 2])
def test_other_tiles(device, stride, rank):
    case = Case(device, bfloat16)
    case.train(layers.conv("w", case.integers("x", (3, 17, 16, 112)), 112, square(3, stride), groups=7))
    with tile_rank(rank):
        check(case)
