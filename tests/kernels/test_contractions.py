"""fprop, dgrad and wgrad on their own. The data are small integers, so every result must be the exact one, rounded."""

import pytest
import torch
from torch import bfloat16, float16, float32, float64

from support import Case, Window
from support.marks import named, sanitized

square = Window.square

# The input's N,H,W,C, the number of filters, the window and the type.
SMALL = named(
    one_pixel=((1, 1, 1, 8), 8, square(1), bfloat16),
    one_channel=((2, 5, 3, 1), 1, square(1), float16),
    point_ragged=sanitized((3, 9, 11, 72), 24, square(1), bfloat16),
    point_odd=((3, 9, 11, 35), 7, square(1), float16),
    point_64_to_256=((2, 14, 14, 64), 256, square(1), bfloat16),
    point_256_to_64=((2, 14, 14, 256), 64, square(1), float16),
    point_520=((1, 17, 19, 520), 520, square(1), bfloat16),
    point_deep=((2, 7, 7, 2048), 512, square(1), bfloat16),
    point_stride_2=((3, 13, 14, 128), 256, square(1, 2), bfloat16),
    point_stride_3=((2, 10, 8, 24), 72, square(1, 3), float16),
    point_padded=((2, 5, 6, 64), 8, square(1, padding=2), bfloat16),
    three_one_pixel=((1, 1, 1, 64), 64, square(3), bfloat16),
    three_one_row=((2, 1, 37, 8), 8, square(3), float16),
    three_one_column=((2, 37, 1, 64), 128, square(3), bfloat16),
    three_ragged=sanitized((3, 9, 11, 72), 24, square(3), float16),
    three_odd=sanitized((2, 7, 9, 35), 7, square(3), bfloat16),
    three_one_channel=((3, 12, 11, 1), 24, square(3), bfloat16),
    three_to_one_channel=((2, 8, 9, 24), 1, square(3), float16),
    three_rgb=((2, 15, 17, 3), 64, square(3), float16),
    three_unpadded=((2, 12, 10, 64), 64, square(3, padding=0), bfloat16),
    three_256=((3, 14, 14, 256), 256, square(3), bfloat16),
    three_520=((2, 7, 7, 520), 128, square(3), float16),
    three_many_images=((300, 2, 2, 64), 72, square(3), bfloat16),
    three_stride_2=((2, 14, 14, 128), 128, square(3, 2), bfloat16),
    three_stride_2_odd=sanitized((3, 13, 9, 24), 72, square(3, 2), float16),
    three_stride_2_one_pixel=((2, 1, 1, 64), 64, square(3, 2), bfloat16),
    three_stride_2_unread_edge=((2, 10, 12, 64), 35, square(3, 2, padding=0), bfloat16),
    three_stride_3=((2, 14, 16, 64), 24, square(3, 3), float16),
    three_dilated=((2, 13, 15, 64), 64, square(3, dilation=2), bfloat16),
    three_dilated_stride_2=((2, 15, 14, 72), 64, square(3, 2, dilation=2), float16),
    three_dilated_past_image=((2, 9, 9, 64), 24, square(3, dilation=36), bfloat16),
    three_dilated_far=((1, 150, 9, 24), 8, square(3, dilation=140), bfloat16),
    two_stride_3=((2, 11, 12, 24), 64, square(2, 3, padding=0), bfloat16),
    five=((2, 11, 13, 24), 72, square(5), float16),
    five_stride_2=((2, 12, 9, 7), 35, square(5, 2), bfloat16),
    one_by_seven=((2, 9, 17, 128), 72, Window((1, 7), before=(0, 3), after=(0, 3)), bfloat16),
    seven_by_one=((2, 17, 9, 64), 128, Window((7, 1), before=(3, 0), after=(3, 0)), float16),
    stem=((2, 64, 64, 3), 64, square(7, 2), bfloat16),
    stem_ragged=sanitized((3, 21, 17, 3), 24, square(7, 2), float16),
    patches_rgb=((2, 48, 35, 3), 72, square(16, 16, padding=0), bfloat16),
    patches_wide=((1, 33, 48, 24), 8, square(16, 16, padding=0), float16),
    point_stride_16=((2, 40, 33, 64), 64, square(1, 16), bfloat16),
    padded_after=((2, 12, 12, 64), 64, Window((3, 3), (2, 2), after=(1, 1)), bfloat16),
    padded_past_filter=((2, 5, 6, 24), 64, Window((3, 3), before=(4, 0), after=(0, 5)), float16),
    all_axes_differ=sanitized((2, 13, 16, 24), 8, Window((3, 2), (2, 3), (1, 2), (2, 0), (0, 1)), bfloat16),
    halo_56=sanitized((1, 11, 56, 64), 64, square(3), bfloat16),
    halo_28=sanitized((2, 13, 28, 128), 128, square(3), float16),
    halo_ragged=((3, 23, 51, 64), 64, square(3), float16),
    halo_wide_image=((1, 7, 300, 64), 64, square(3), bfloat16),
    fp32_point=((3, 9, 11, 72), 130, square(1), float32),
    fp32_three=sanitized((2, 9, 11, 35), 7, square(3, 2), float32),
    fp32_stem=((2, 21, 17, 3), 24, square(7, 2), float32),
    fp64_point=((1, 17, 19, 520), 3, square(1, 2), float64),
    fp64_all_axes_differ=((2, 13, 16, 7), 72, Window((3, 2), (2, 3), (1, 2), (2, 0), (0, 1)), float64),
)

# Each of 132 persistent blocks takes several tiles of 256 pixels, and their number is not a multiple of 132.
LARGE = named(
    point_64_to_256=((37, 56, 56, 64), 256, square(1), bfloat16),
    point_256_to_64=((37, 56, 56, 256), 64, square(1), float16),
    point_ragged=((131, 27, 29, 72), 520, square(1), bfloat16),
    point_stride_2=((67, 56, 56, 64), 512, square(1, 2), bfloat16),
    halo_56=((37, 56, 56, 64), 64, square(3), bfloat16),
    halo_28=((141, 28, 28, 128), 128, square(3), bfloat16),
    halo_56_wide=((37, 56, 56, 128), 128, square(3), float16),
    halo_28_narrow=((141, 28, 28, 64), 64, square(3), float16),
    three_256=((400, 14, 14, 256), 256, square(3), bfloat16),
    three_stride_2=((131, 55, 56, 128), 128, square(3, 2), bfloat16),
    stem=((9, 224, 224, 3), 64, square(7, 2), bfloat16),
    batch_above_65535=((70001, 2, 2, 8), 24, square(3), float16),
    fp32=((37, 28, 28, 24), 72, square(3), float32),
)


def check_conv(case: Case, shape: tuple[int, ...], filters: int, window: Window, layout: str = "dense") -> str:
    """Returns the kernels' names."""
    x = case.integers("x", shape, layout=layout)
    w = case.integers("w", (filters, *window.size, shape[-1]), layout=layout)
    case.train(x.conv(w, window), layout=layout)
    return " ".join(step["name"] for step in case.check().steps())


@pytest.mark.parametrize(("shape", "filters", "window", "dtype"), SMALL)
def test_conv(device: str, shape: tuple[int, ...], filters: int, window: Window, dtype: torch.dtype) -> None:
    check_conv(Case(device, dtype), shape, filters, window)


@pytest.mark.parametrize(("shape", "filters", "window", "dtype"), LARGE)
def test_large_conv(
    request, device: str, shape: tuple[int, ...], filters: int, window: Window, dtype: torch.dtype
) -> None:
    case = Case(device, dtype)
    names = check_conv(case, (case.batch(shape[0]), *shape[1:]), filters, window)
    assert "_halo" in names or not (case.is_hopper and "halo" in request.node.name)


@pytest.mark.parametrize(
    ("layout", "window"),
    named(
        planar=("planar", square(3)),
        sliced=sanitized("sliced", square(3, 2)),
        sliced_point=("sliced", square(1)),
        misaligned=("misaligned", square(1)),
        expanded=("expanded", square(3)),
    ),
)
def test_operand_layouts(device: str, layout: str, window: Window) -> None:
    check_conv(Case(device, bfloat16), (2, 9, 10, 64), 24, window, layout)


@pytest.mark.parametrize("rewrite", ["space_to_depth", "compact_dgrad"])
def test_strided_conv_without_its_rewrite(device: str, rewrite: str) -> None:
    case = Case(device, bfloat16)
    window = square(7 if rewrite == "space_to_depth" else 1, 2)
    case.train(case.integers("x", (2, 19, 22, 8)).conv(case.integers("w", (64, *window.size, 8)), window))
    case.check({rewrite: False})


@pytest.mark.parametrize(
    ("shape", "features", "dtype"),
    named(
        classifier=((32, 2048), 1000, bfloat16),
        wide_666=sanitized((37, 666), 666, float16),
        to_one=((300, 256), 1, bfloat16),
        from_one=((300, 1), 64, float16),
        one_row=((1, 512), 10, bfloat16),
        three_axes=((3, 50, 72), 128, bfloat16),
        deep=((5, 16384), 24, float16),
        fp32=((37, 666), 10, float32),
    ),
)
def test_linear(device: str, shape: tuple[int, ...], features: int, dtype: torch.dtype) -> None:
    case = Case(device, dtype)
    y = case.integers("x", shape).conv(case.integers("w", (features, shape[-1])))
    case.train(y + case.integers("bias", (features,)))
    case.check()


@pytest.mark.parametrize("dtype", [bfloat16, float16, float32, float64], ids=str)
def test_real_numbers(device: str, dtype: torch.dtype) -> None:
    """Integers would hide an operand or an accumulator that lost its low bits."""
    case = Case(device, dtype)
    x, w = case.normal("x", (2, 9, 10, 64)), case.normal("w", (72, 3, 3, 64))
    y = x.conv(w, square(3))
    case.output(y=y)
    case.backward([y], [case.normal("dy", y.shape)], [x, w])
    case.check()


@pytest.mark.parametrize("layout", ["dense", "planar"])
def test_fp32_master_weights(device: str, layout: str) -> None:
    case = Case(device, bfloat16)
    x, w = case.integers("x", (2, 9, 10, 24)), case.normal("w", (64, 3, 3, 24), float32, layout)
    case.train(x.conv(w.cast(bfloat16), square(3)))
    case.check()


def test_sums_beyond_the_range_of_fp16(device: str) -> None:
    """Partial sums of 2**17 must cancel in the accumulator; a result that large becomes Inf."""
    case = Case(device, float16)
    signs = torch.ones(8, 1024)
    signs[:4, 512:] = -1
    case.output(y=case.input("x", torch.full((70, 1024), 256.0)).conv(case.input("w", signs)))
    case.check()


@pytest.mark.parametrize(
    ("channels", "window"), named(point=(72, square(1)), three=(64, square(3)), stem=(3, square(7, 2)))
)
def test_nan_and_inf_reach_only_their_windows(device: str, channels: int, window: Window) -> None:
    case = Case(device, float16)
    x = case.randint((2, 20, 28, channels))
    x[0, 0, 27, 1], x[1, 9, 11, 0], x[1, 19, 0, 2] = torch.nan, torch.inf, -torch.inf
    case.output(y=case.input("x", x).conv(case.integers("w", (64, *window.size, channels)), window).relu())
    case.check()
