"""The mma skeletons, which an H100 runs when it plans as another chip."""

import pytest
import torch
from torch import bfloat16, float16, float32

from support import Case, Window
from support.layers import add_relu, channel_vector, conv, group_norm, norm, transposed_conv
from support.marks import named, sanitized

square = Window.square


@pytest.fixture(
    params=["cpu", "sm_80", *(pytest.param(f"cuda as {chip}", marks=pytest.mark.gpu) for chip in ("sm_80", "sm_86"))]
)
def device(request, monkeypatch):
    device, _, chip = request.param.partition(" as ")
    monkeypatch.setenv("SPOTWELD_PLAN_AS", chip)
    return device


def check(case, rewrites=None):
    """Returns the names of the contractions' kernels."""
    names = [step["name"] for step in case.check({"gram": False, **(rewrites or {})}).steps() if step["flops"]]
    assert case.target == "cpu" or all("_mma_" in name for name in names), names
    return names


@pytest.mark.parametrize("dtype", [bfloat16, float32], ids=["bf16", "tf32"])
@pytest.mark.parametrize(
    ("shape", "filters", "window"),
    named(
        point=((3, 9, 11, 72), 136, square(1)),
        one_pixel=((1, 1, 1, 8), 8, square(3)),
        few_filters=((2, 8, 9, 24), 3, square(3)),
        odd=((2, 7, 9, 35), 19, square(3, 2)),
        all_axes_differ=((2, 13, 16, 24), 40, Window((3, 2), (2, 3), (1, 2), (2, 0), (0, 1))),
        phases_without_taps=((2, 11, 12, 24), 64, square(2, 3, padding=0)),
        patches=((1, 33, 20, 16), 8, square(10, 10, padding=0)),
        dilated_far=((1, 150, 3, 24), 8, square(3, dilation=140)),
        stem=((2, 21, 17, 3), 24, square(7, 2)),
        line=((3, 50, 40), 24, square(5, 2, axes=1)),
        volume=((2, 5, 6, 7, 16), 24, square(3, 2, axes=3)),
    ),
)
def test_windows(device, shape, filters, window, dtype):
    case = Case(device, dtype, tf32=dtype == float32)
    case.train(case.integers("x", shape).conv(case.integers("w", (filters, *window.size, shape[-1])), window))
    check(case)


@pytest.mark.parametrize("dtype", [float16, float32], ids=["fp16", "tf32"])
@pytest.mark.parametrize("rank", range(18))
def test_every_tile(device, monkeypatch, rank, dtype):
    """Between two norms, with a residual's mask. On a GPU each block takes several tiles."""
    monkeypatch.setenv("SPOTWELD_TILE_RANK", str(rank))
    case = Case(device, dtype, tf32=dtype == float32)
    x = add_relu("residual", case.integers("x", (case.batch(150), 17, 19, 72)))
    y = conv("w", x, 200, square(3))
    case.output(y=y, normalized=norm("norm", y))
    case.backward([y], [case.integers("dy", y.shape)], case.inputs[:3])
    check(case)


@pytest.mark.parametrize(
    ("dtype", "window"), named(bf16=sanitized(bfloat16, square(3, 2)), tf32=sanitized(float32, square(1)))
)
def test_a_residual_block(device, dtype, window):
    case = Case(device, dtype, tf32=dtype == float32)
    x = norm("first", case.integers("x", (2, 9, 11, 72))).relu()
    y = norm("second", conv("w", x, 136, window))
    case.train(add_relu("residual", y))
    check(case)


@pytest.mark.parametrize(
    ("shape", "window", "dtype", "rank"),
    named(
        ragged=sanitized((3, 33, 35, 24), square(3), bfloat16, 0),
        matrix=((3, 33, 35, 24), square(1), float32, 1),
        strided=((2, 67, 65, 24), square(3, 2), float16, 2),
        more_tiles_than_blocks=((3, 300, 284, 8), square(3), bfloat16, 3),
        more_images_than_blocks=((500, 16, 16, 8), square(1), bfloat16, 4),
    ),
)
def test_each_image_is_reduced_apart(device, monkeypatch, shape, window, dtype, rank):
    monkeypatch.setenv("SPOTWELD_TILE_RANK", str(rank))
    case = Case(device, dtype, tf32=dtype == float32)
    sides = [min(side, 67) if device == "cpu" else side for side in shape[1:-1]]
    x = conv("w1", case.integers("x", (case.batch(shape[0]), *sides, shape[-1])), 72, window)
    x = x + case.integers("time", (x.shape[0], 1, 1, 72), float32)
    case.train(conv("w2", group_norm("norm", x, 8), 24, window), case.inputs[:2])
    steps = case.check().steps()
    for ops in ({"conv", "moments"}, {"dgrad", "sum"}):
        assert any(ops <= set(step["ops"]) for step in steps)


def test_a_forward_and_a_transposed_product_share_their_sums(device):
    case = Case(device, bfloat16)
    y = conv("wa", case.integers("a", (2, 9, 11, 72)), 136, square(3))
    y = y + transposed_conv("wb", case.integers("b", (2, 9, 11, 24)), 136, square(1))
    case.output(y=(y + channel_vector("bias", y)).relu())
    assert len(check(case)) == 1


@pytest.mark.parametrize(
    ("groups", "inputs", "filters", "dtype"),
    named(wide=(2, 72, 136, float16), tf32=(3, 12, 20, float32)),
)
def test_groups(device, groups, inputs, filters, dtype):
    """Those that neither the grouped skeleton nor the depthwise one takes."""
    case = Case(device, dtype, tf32=dtype == float32)
    x, w = case.integers("x", (2, 9, 10, groups * inputs)), case.integers("w", (groups * filters, 3, 3, inputs))
    case.train(x.conv(w, square(3, 2), groups).relu())
    check(case)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_eight_bits(device, monkeypatch, dtype):
    if dtype != torch.int8:
        if device == "cuda" and torch.cuda.get_device_capability() < (8, 9):
            pytest.skip("this GPU has no FP8")
        device = device.replace("sm_80", "sm_89")
        monkeypatch.setenv("SPOTWELD_PLAN_AS", "sm_89")
    case = Case(device, float16)
    y = conv("w", case.integers("x", (2, 9, 11, 80), dtype), 72, square(3, 2), dtype)
    case.output(y=(y.cast(float32) * 0.125).relu().cast(dtype))
    check(case)


def test_tf32_rounds(device):
    """Cutting the low bits off would lose almost a whole place of this number."""
    case = Case(device, float32, tf32=True)
    x = case.input("x", torch.full((40, 8), 1 + 0.95 * 2**-10))
    case.output(y=x.conv(case.input("w", torch.eye(8))))
    check(case)


def test_tf32_on_real_numbers(device):
    case = Case(device, float32, tf32=True)
    x, w = case.normal("x", (2, 9, 10, 64)), case.normal("w", (72, 3, 3, 64))
    y = x.conv(w, square(3))
    case.output(y=y)
    case.backward([y], [case.normal("dy", y.shape)], [x, w])
    check(case)


def test_nan_and_inf_reach_only_their_windows(device):
    case = Case(device, float16)
    x = case.randint((2, 10, 12, 40))
    x[0, 0, 11, 1], x[1, 4, 5, 0], x[1, 9, 0, 2] = torch.nan, torch.inf, -torch.inf
    case.output(y=case.input("x", x).conv(case.integers("w", (48, 3, 3, 40)), square(3)).relu())
    check(case)


@pytest.mark.parametrize("chip", ["sm_86", "sm_87", "sm_89", "sm_100", "sm_120"])
@pytest.mark.parametrize("dtype", [float16, float32], ids=["fp16", "tf32"])
def test_a_large_layer_compiles_without_spills(chip, dtype):
    case = Case(chip, dtype, tf32=dtype == float32)
    y = conv("w", case.integers("x", (128, 28, 28, 256)), 256, square(3))
    case.output(y=y)
    case.backward([y], [case.integers("dy", y.shape)], case.inputs[:2])
    assert len(check(case)) == 3
