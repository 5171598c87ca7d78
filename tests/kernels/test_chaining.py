"""Launches of several kernels: a weight gradient behind the dgrad that makes its operand, and chains of layers."""

import pytest
import torch
from torch import bfloat16, float16

from support import Case, records
from support.layers import add_relu, channel_vector, conv
from support.machine_code import local_bytes
from support.marks import named, sanitized


@pytest.mark.parametrize(
    ("shape", "narrow", "wide", "dtype"),
    named(
        ragged=sanitized((2, 9, 11), [72], 136, bfloat16),
        two_gradients=sanitized((1, 7, 10), [64, 24], 256, float16),
        one_box=((37, 56, 56), [64], 256, bfloat16),
        two_boxes=((67, 28, 28), [128], 512, float16),
    ),
)
def test_weight_gradients_ride_on_the_dgrad(
    device: str, shape: tuple[int, int, int], narrow: list[int], wide: int, dtype: torch.dtype
) -> None:
    case = Case(device, dtype)
    pixels = (case.batch(shape[0]), *shape[1:])
    first, *others = (conv(f"w{i}", case.integers(f"a{i}", (*pixels, c)), wide) for i, c in enumerate(narrow))
    joined = add_relu("residual", sum(others, first))
    weights = [value for value in case.inputs if value.name.startswith("w")]
    y = conv("next", joined, 64)
    case.output(y=y)
    case.backward([y, joined], [case.integers("dy", y.shape), case.integers("dskip", joined.shape)], weights)
    steps = case.check().steps()
    if case.is_hopper:
        assert [step["ops"].count("wgrad") for step in steps if "dgrad" in step["ops"]] == [len(narrow)]


@pytest.mark.parametrize(
    ("rows", "widths", "dtype", "chains"),
    named(
        ragged=sanitized(333, [40, 72, 128, 24, 16], bfloat16, [4]),
        odd_output=sanitized(70, [200, 64, 64, 3], float16, [3]),
        many_turns=(100_003, [64, 128, 128, 128, 128, 16], bfloat16, [5]),
        too_deep_for_one=(30_000, [128] * 9, float16, [5, 3]),
        wide_in_between=(5_000, [32, 64, 64, 512, 64, 8], bfloat16, [2]),
    ),
)
@pytest.mark.parametrize("trains", [True, False])
def test_narrow_layers_chain(
    device: str, rows: int, widths: list[int], dtype: torch.dtype, chains: list[int], trains: bool
) -> None:
    case = Case(device, dtype)
    y = case.integers("x", (1, 1, rows if device != "cpu" else min(rows, 500), widths[0]))
    for i, width in enumerate(widths[1:]):
        y = y.relu() if i else y
        # Two weights of 1 or -1 in a row on average, so that sums stay small integers however deep the chain.
        shape = (width, 1, 1, y.shape[-1])
        kept = torch.special.ndtr(case.randn(shape)) < 2 / shape[-1]
        y = y.conv(case.input(f"w{i}", case.randn(shape).sign() * kept))
        y = y + channel_vector(f"b{i}", y)
    if trains:
        case.train(y)
    else:
        case.output(y=y)
    executable = case.check()
    if case.is_hopper:
        steps = [step for step in executable.steps() if step["name"].startswith("spotweld_chain")]
        assert [step["ops"].count("conv") for step in steps] == chains
        if not trains and chains == [len(widths) - 1]:
            assert executable.workspace_bytes(0) < 16 * rows * 4, "a hidden layer went to memory"


@pytest.mark.sanitize
def test_a_chain_hides_its_spare_channels(device: str) -> None:
    case = Case(device, bfloat16)
    x = case.input("x", case.randint((1, 1, 200, 16)).abs() + 1)
    w = case.input("w0", case.randint((24, 1, 1, 16)).abs() + 1)
    hidden = case.pointwise("rsqrt", x.conv(w))  # Past the last channel the sum is 0, and this is Inf.
    case.output(hidden=hidden)
    case.output(y=conv("w2", conv("w1", hidden, 72).relu(), 8))
    steps = case.check().steps()
    assert not case.is_hopper or [step["name"] for step in steps] == ["spotweld_chain_3"]


@pytest.mark.parametrize("activation", ["gelu", "sigmoid"])
def test_a_chain_with_a_smooth_activation_does_not_spill(activation: str) -> None:
    graph = records.Graph()
    x = y = graph.input("x", (999, 48), "bfloat16")
    for i, width in enumerate([128, 64, 16]):
        y = records.pointwise(activation, [records.conv(y, graph.input(f"w{i}", (width, y.shape[-1]), "bfloat16"))])
    graph.output("y", y)
    graph.output("dx", records.gradient(x, [y], [graph.input("dy", y.shape, "bfloat16")]), 1)
    assert local_bytes(graph.compile("sm_90"))["spotweld_chain_3"] == 0
