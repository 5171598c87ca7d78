"""What runs on a contraction's tile before it is stored, forward and backward."""

import math

import pytest
import torch
from torch import bfloat16, float16, float32

from fuzzing.choices import switched
from support import Case, Window
from support.layers import add_relu, channel_vector, conv, frozen_norm, norm, transposed_conv
from support.marks import named, sanitized

square = Window.square
Shape = tuple[int, ...]
LAYER = ("shape", "filters", "window", "dtype")


def start(device: str, dtype: torch.dtype, shape: Shape) -> tuple[Case, Shape]:
    case = Case(device, dtype)
    return case, (case.batch(shape[0]), *shape[1:])


@pytest.mark.parametrize(
    LAYER,
    named(
        ragged=sanitized((2, 9, 11, 24), 72, square(1), bfloat16),
        odd=((2, 9, 11, 7), 35, square(3), float16),
        wide=((2, 15, 13, 64), 520, square(1), float16),
        strided=((2, 15, 14, 64), 128, square(3, 2), bfloat16),
        large=((37, 56, 56, 64), 256, square(1), bfloat16),
        halo=((37, 56, 56, 64), 64, square(3), bfloat16),
        fp32=((2, 9, 11, 7), 35, square(3), float32),
    ),
)
def test_scale_bias_residual_relu(device: str, shape: Shape, filters: int, window: Window, dtype: torch.dtype) -> None:
    case, shape = start(device, dtype, shape)
    y = conv("w", case.integers("x", shape), filters, window)
    y = y * channel_vector("scale", y) + channel_vector("bias", y)
    case.train((y + case.integers("residual", y.shape)).relu())
    case.check()


@pytest.mark.parametrize("layout", ["planar", "sliced", "misaligned"])
def test_residual_layouts(device: str, layout: str) -> None:
    case = Case(device, bfloat16)
    y = conv("w", case.integers("x", (3, 9, 11, 64)), 72)
    case.output(y=y + case.integers("residual", y.shape, layout=layout))
    case.check()


def test_a_large_planar_result_takes_a_copy(device: str) -> None:
    case = Case(device, bfloat16)
    case.output(layout="planar", y=conv("w", case.integers("x", (case.batch(9), 61, 63, 64)), 128).relu())
    assert len(case.check().steps()) == (1 if device == "cpu" else 2)


def test_broadcast_operands_and_several_outputs(device: str) -> None:
    case = Case(device, float16)
    y = conv("w", case.integers("x", (3, 9, 11, 64)), 72, square(3))
    gated = y * case.integers("per_image", (3, 1, 1, 72)) + case.integers("per_pixel", (3, 9, 11, 1))
    wide = case.pointwise("add", gated, case.integers("residual", y.shape, float32), dtype=float32)
    case.output(y=y, gated=gated.relu(), wide=wide, total=gated.sum(0, 3))
    case.check()


@pytest.mark.parametrize(
    LAYER,
    named(
        ragged=sanitized((2, 9, 11, 24), 72, square(3), float16),
        odd=((2, 9, 11, 35), 7, square(1), bfloat16),
        two_pixels=((2, 1, 1, 64), 64, square(1), bfloat16),
        wide=((2, 15, 13, 64), 520, square(1), bfloat16),
        stem=((9, 224, 224, 3), 64, square(7, 2), bfloat16),
        large=((37, 56, 56, 64), 256, square(1), bfloat16),
        large_wide=((131, 27, 29, 72), 520, square(1), float16),
        halo_56=((37, 56, 56, 64), 64, square(3), bfloat16),
        halo_ragged=((141, 27, 29, 128), 128, square(3), float16),
        fp32=((2, 9, 11, 7), 35, square(3), float32),
    ),
)
def test_statistics(device: str, shape: Shape, filters: int, window: Window, dtype: torch.dtype) -> None:
    """The bias would show a tile's unused rows in the statistics."""
    case, shape = start(device, dtype, shape)
    y = conv("w", case.integers("x", shape), filters, window)
    case.output(y=norm("norm", y + channel_vector("bias", y)))
    case.check({"gram": False})


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    LAYER,
    named(
        ragged=sanitized((2, 5, 7, 24), 72, square(4, 2, padding=1), bfloat16),
        odd=((2, 5, 7, 35), 3, square(3, 2), float16),
        gaps=((2, 5, 4, 64), 16, square(2, 3, padding=0), bfloat16),
        large=((37, 28, 28, 128), 64, square(2, 2, padding=0), bfloat16),
    ),
)
def test_norm_behind_a_transposed_conv(
    device: str, shape: Shape, filters: int, window: Window, dtype: torch.dtype, training: bool
) -> None:
    case, shape = start(device, dtype, shape)
    y = transposed_conv("w", case.integers("x", shape), filters, window)
    case.train((norm if training else frozen_norm)("norm", y + channel_vector("bias", y)).relu())
    case.check()


@pytest.mark.parametrize(
    ("batch", "mean", "dtype"), named(fp16=(2, 200, float16), fp16_large=(141, 200, float16), fp32=(2, 1e5, float32))
)
def test_statistics_of_a_large_mean(device: str, batch: int, mean: float, dtype: torch.dtype) -> None:
    case, shape = start(device, dtype, (batch, 27, 29, 64))
    # Whole numbers and a filter that only picks channels keep the product exact, so the bound is the statistics' own.
    step = 1 / 8 if dtype == float16 else 1
    x = case.input("x", (case.randn(shape) / step).round() + mean / step)
    case.output(y=norm("norm", x.conv(case.input("w", torch.eye(64).flip(0))) * step))
    case.check({"gram": False})


@pytest.mark.parametrize(
    LAYER,
    named(
        ragged=sanitized((2, 9, 11, 72), 24, square(1), bfloat16),
        odd=((2, 9, 11, 35), 7, square(3), float16),
        wide=((2, 15, 13, 520), 64, square(1), float16),
        strided=sanitized((2, 13, 10, 24), 64, square(3, 2), bfloat16),
        strided_point=((2, 13, 10, 128), 64, square(1, 2), float16),
        stride_3=((2, 13, 11, 64), 24, square(2, 3, padding=0), bfloat16),
        large=((37, 56, 56, 256), 64, square(1), bfloat16),
        large_strided=((67, 55, 56, 128), 128, square(3, 2), bfloat16),
        halo_56=((37, 56, 56, 64), 64, square(3), bfloat16),
        halo_28=((141, 28, 28, 128), 128, square(3), float16),
        fp32=((2, 9, 11, 35), 7, square(3, 2), float32),
    ),
)
def test_dgrad_skip_mask_and_sums(device: str, shape: Shape, filters: int, window: Window, dtype: torch.dtype) -> None:
    """The border of two residual blocks: dgrad adds the skip's gradient, applies the mask and sums for the norm."""
    case, shape = start(device, dtype, shape)
    joined = add_relu("residual", norm("norm", case.integers("x", shape)))
    inputs = list(case.inputs)
    y = conv("w", joined, filters, window)
    case.output(y=y)
    case.backward([y, joined], [case.integers("dy", y.shape), case.integers("dskip", shape)], inputs)
    case.check()


@pytest.mark.parametrize(
    LAYER,
    named(
        point=((2, 9, 11, 64), 256, square(1), bfloat16),
        halo=((37, 56, 56, 64), 64, square(3), bfloat16),
        strided=((2, 13, 10, 128), 128, square(3, 2), float16),
    ),
)
def test_norm_and_relu_before_conv(device: str, shape: Shape, filters: int, window: Window, dtype: torch.dtype) -> None:
    """Without a residual the mask can be recomputed. The padding must stay zero, whatever the norm's shift."""
    case, shape = start(device, dtype, shape)
    case.train(conv("w", norm("norm", case.integers("x", shape)).relu(), filters, window))
    case.check()


@pytest.mark.parametrize(
    ("shape", "main", "dtype"),
    named(
        point=sanitized((2, 13, 10, 72), square(1), bfloat16),
        strided_three=((2, 13, 14, 64), square(3, 2), float16),
        large=((37, 56, 56, 256), square(1), bfloat16),
    ),
)
def test_strided_shortcut_beside_a_main_branch(device: str, shape: Shape, main: Window, dtype: torch.dtype) -> None:
    case, shape = start(device, dtype, shape)
    x = norm("norm", case.integers("x", shape)).relu()
    inputs = list(case.inputs)
    y, shortcut = conv("w", x, 64, main), conv("projection", x, 128, square(1, 2))
    case.output(y=y, shortcut=shortcut)
    case.backward([y, shortcut], [case.integers("dy", y.shape), case.integers("dshortcut", shortcut.shape)], inputs)
    case.check()


@pytest.mark.parametrize(
    ("shape", "first", "stride", "dtype"),
    named(
        points=sanitized((2, 9, 11, 24), square(1), 1, bfloat16),
        three_and_strided_point=((2, 7, 6, 72), square(3), 2, float16),
        large=((141, 28, 28, 128), square(1), 2, bfloat16),
        fp32=((2, 7, 6, 7), square(3), 2, float32),
    ),
)
def test_two_convs_added(device: str, shape: Shape, first: Window, stride: int, dtype: torch.dtype) -> None:
    case, (n, h, w, c) = start(device, dtype, shape)
    a = conv("wa", case.integers("a", (n, h, w, c)), 136, first)
    b = conv("wb", case.integers("b", (n, h * stride, w * stride - stride + 1, 64)), 136, square(1, stride))
    case.train((a + b + channel_vector("bias", a)).relu())
    case.check()


def test_two_dgrads_added(device: str) -> None:
    case = Case(device, bfloat16)
    x = case.integers("x", (3, 9, 11, 72))
    case.train(conv("wa", x, 24, square(3)) + conv("wb", x, 24) * 2.0)
    case.check()


@pytest.mark.parametrize(("window", "dtype"), named(point=(square(1), bfloat16), strided=(square(3, 2), float16)))
def test_frozen_norm(device: str, window: Window, dtype: torch.dtype) -> None:
    case = Case(device, dtype)
    y = frozen_norm("norm", conv("w", case.integers("x", (3, 9, 11, 64)), 72, window))
    case.train(add_relu("residual", y))
    case.check()


@pytest.mark.parametrize("heavy", named(many_loads=sanitized(26), fp64=(0,)))
def test_a_heavy_epilogue_leaves_the_convolution_on_the_tensor_cores(device: str, heavy: int) -> None:
    case = Case(device, bfloat16)
    y = conv("w", case.integers("x", (3, 9, 11, 64)), 72, square(3))
    outputs = {f"y{i}": y + float(i) for i in range(heavy)}
    wide = case.integers("wide", y.shape, float32 if heavy else torch.float64)
    case.output(**outputs, z=case.pointwise("add", y, wide, dtype=wide.node.dtype))
    case.check()


@pytest.mark.parametrize(
    ("shape", "filters", "window", "dtype", "layout"),
    named(
        ragged=sanitized((2, 9, 11, 32), 80, square(1), torch.int8, "dense"),
        halo=((2, 15, 14, 64), 64, square(3), torch.float8_e4m3fn, "sliced"),
        strided=((2, 15, 14, 64), 128, square(3, 2), torch.float8_e5m2, "dense"),
        large=((37, 56, 56, 64), 256, square(1), torch.int8, "dense"),
    ),
)
def test_a_residual_of_8_bits(
    device: str, shape: Shape, filters: int, window: Window, dtype: torch.dtype, layout: str
) -> None:
    case, shape = start(device, bfloat16, shape)
    y = conv("w", case.integers("x", shape, dtype), filters, window, dtype).cast(float32) * 0.125
    every_byte = (case.randint(y.shape, 128) / (1 if dtype == torch.int8 else 64)).clamp(max=127)
    residual = case.input("residual", every_byte, dtype, layout).cast(float32)
    case.output(narrow=(y + residual * 0.5).cast(dtype), wide=(y + residual).cast(bfloat16))
    case.check(portable=dtype != torch.int8 and case.lacks_fp8)


@pytest.mark.parametrize("window", [square(1), square(3)], ids=["1x1", "3x3"])
def test_a_shortcuts_gradient_waits_where_the_inputs_gradient_goes(device: str, window: Window) -> None:
    case, shape = start(device, bfloat16, (8, 27, 28, 64))
    x = case.integers("x", shape)
    case.train((conv("w", conv("v", x, 8, window), 64) + x).relu(), [x])
    with switched(prologues=False):
        assert case.check().workspace_bytes(1) < math.prod(shape)
