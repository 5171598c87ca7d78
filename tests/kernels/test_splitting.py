"""Convolutions of few tiles or many phases, whose blocks share their sums."""

import pytest
from torch import bfloat16, float16, float32

import spotweld
from fuzzing.choices import tile_rank
from support import Case, Window
from support.layers import add_relu, channel_vector, conv, group_norm, norm, transposed_conv
from support.marks import named, sanitized

square = Window.square


@pytest.fixture(autouse=True)
def whole_sums():
    """Here they are split, as by default."""


def check(case, rank=0):
    with tile_rank(rank):
        names = [step["name"] for step in case.check().steps()]
    assert case.target == "cpu" or any(name.endswith("_split") for name in names), names


@pytest.mark.parametrize("rank", [0, 3])
@pytest.mark.parametrize(
    ("shape", "filters", "window", "dtype"),
    named(
        one_row=((1, 1, 1, 20008), 10, square(1), bfloat16),
        rows=((1, 3, 50, 6152), 136, square(1), float32),
        taps_and_channels=sanitized((2, 9, 8, 200), 72, square(7), float16),
        taps=((1, 23, 20, 40), 8, square(15, 4), bfloat16),
        volume=((1, 3, 4, 5, 520), 24, square(3, axes=3), float16),
    ),
)
def test_a_deep_sum(device, shape, filters, window, dtype, rank):
    case = Case(device, dtype, tf32=dtype == float32)
    y = conv("w", case.integers("x", shape), filters, window)
    case.train(add_relu("residual", y + channel_vector("bias", y)))
    check(case, rank)


@pytest.mark.parametrize(
    ("shape", "filters", "window", "dtype"),
    named(
        patches=sanitized((2, 5, 3, 136), 24, square(8, 8, padding=0), bfloat16),
        more_phases_than_blocks=((4, 9, 7, 40), 8, square(16, 16, padding=0), float16),
        phases_without_taps=((2, 5, 6, 520), 16, square(5, 8, padding=0), float16),
        overlapping=((1, 4, 3, 264), 72, square(11, 4), float32),
        deep=((1, 4, 3, 4104), 40, square(3, 2), bfloat16),
    ),
)
def test_phases(device, shape, filters, window, dtype):
    case = Case(device, dtype, tf32=dtype == float32)
    case.output(y=transposed_conv("w", case.integers("x", shape), filters, window).relu())
    check(case)


@pytest.mark.parametrize("stride", named(many=(1024,), beyond_an_int=sanitized(65536)))
def test_too_many_phases_take_the_portable_kernel(device, stride):
    case = Case(device, float16)
    dy, w = case.integers("dy", (2, 1, 1, 16)), case.integers("w", (16, 3, 3, 16))
    case.output(dx=dy.dgrad(w, square(3, stride, padding=0), [2, 4, 4, 16]))
    case.check(portable=True)


@pytest.mark.parametrize("layer", [norm, lambda name, x: group_norm(name, x, 4)], ids=["batch", "group"])
def test_before_a_norm(device, layer):
    case = Case(device, bfloat16)
    case.train(layer("norm", conv("w", case.integers("x", (2, 16, 16, 1032)), 40, square(5))))
    check(case)


@pytest.mark.sanitize
def test_groups_that_only_their_epilogue_keeps_from_the_grouped_skeleton(device):
    case = Case(device, bfloat16)
    y = conv("w", case.integers("x", (1, 7, 7, 512)), 256, square(5), groups=8)
    for i in range(3):
        y = y + case.integers(f"residual{i}", y.shape, layout="misaligned")
    case.output(y=y)
    first, *later = (step["name"] for step in case.check().steps())
    assert not later or first.endswith("_split"), "a kernel adds up parts that nothing has written"


def test_a_workspace_limit_keeps_the_sums_whole():
    g = spotweld.Graph()
    g.output("y", g.matmul(g.input("a", (8, 20000), "float16"), g.input("b", (20000, 64), "float16")))
    assert "_split" in str(g.compile("sm_90")) and "_split" not in str(g.compile("sm_90", workspace_limit=0))


def test_a_wrong_switch_is_an_error(monkeypatch):
    case = Case("sm_90", bfloat16)
    case.output(y=conv("w", case.integers("x", (2, 8)), 8))
    monkeypatch.setenv("SPOTWELD_SPLIT_SUMS", "no")
    with pytest.raises(spotweld.Error, match='SPOTWELD_SPLIT_SUMS must be 0 or 1, got "no"'):
        case.compile()


@pytest.mark.parametrize("dtype", [bfloat16, float32], ids=["bf16", "tf32"])
def test_a_large_weight_gradient_of_few_rows_has_no_parts(device, dtype):
    case = Case(device, dtype, tf32=dtype == float32)
    case.train(conv("w", case.integers("x", (1, 1, 5, 1032)), 1040, square(1)))
    steps = case.check().steps()
    assert any("wgrad" in step["ops"] for step in steps) == (device == "cpu")
