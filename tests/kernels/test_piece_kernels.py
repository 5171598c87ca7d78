"""Kernels that write a piece of a concatenation, or read a slice."""

import pytest
from torch import bfloat16, float16, float32

from fuzzing.features import features_of
from support import Case, Value, Window
from support.layers import conv, dense_block, norm, split_stage
from support.marks import named, sanitized

square = Window.square


def copies(executable, least):
    return [step for step in executable.steps() if step["ops"] == ["copy"] and step["bytes"] >= least]


@pytest.mark.parametrize(
    ("width", "dtype"),
    named(narrow=sanitized(16, bfloat16), boxes=(64, float16), ragged=(72, bfloat16), wide=(8, float32)),
)
def test_a_split_stage_copies_nothing(device, width, dtype):
    case = Case(device, dtype)
    case.train(split_stage("s", case.integers("x", (3, 33, 35, 64)), width, norm))
    executable = case.check()
    assert not copies(executable, 3 * 33 * 35 * width * 4 + 1)
    convolutions = [features_of(name, source) for name, source, *_ in executable.kernels() if "_conv_" in name]
    assert not any(("route", "Element") in features for features in convolutions)


@pytest.mark.parametrize("width", [3, 32])
def test_a_dense_block(device, width):
    case = Case(device, bfloat16)
    case.train(dense_block("b", case.integers("x", (2, 13, 17, 24)), width, 3))
    steps = case.check().steps()
    assert width == 3 or sum("moments" in step["ops"] for step in steps) == 3


@pytest.mark.parametrize("window", [square(1), square(3), square(3, 2)], ids=["matrix", "halo", "strided"])
@pytest.mark.parametrize("dtype", [float16, float32])
def test_convolutions_into_pieces_and_from_slices(device, window, dtype):
    """In backward each slice of the seed is a weight gradient's operand."""
    case = Case(device, dtype)
    x = case.integers("x", (3, 20, 27, 56))
    pieces = [
        conv(f"w{i}", x.slice(3, *cut), width, window) for i, (cut, width) in enumerate([((0, 24), 16), ((24, 56), 24)])
    ]
    case.train(Value.concat(*pieces))
    assert not copies(case.check(), 3 * 20 * 27 * 16 * 2 * dtype.itemsize)


@pytest.mark.sanitize
def test_a_chain_of_layers_leaves_each_in_its_piece(device):
    case = Case(device, bfloat16)
    first = conv("v", case.integers("x", (2, 31, 33, 64)), 64).relu()
    case.output(y=first.concat(conv("u", conv("w", first, 128).relu(), 40)))
    steps = case.check().steps()
    assert not case.is_hopper or "chain" in steps[-1]["name"]


@pytest.mark.parametrize("size", [pytest.param(1, marks=pytest.mark.sanitize), 3])
def test_an_upsampled_piece_is_never_stored(device, size):
    case = Case(device, bfloat16)
    small, skip = case.integers("small", (3, 15, 17, 128)), case.integers("skip", (3, 30, 34, 64))
    case.train(conv("w", small.upsample(2, 2).concat(skip), 64, square(size)))
    executable = case.check({"fold_upsampling": True})
    assert max(executable.saved_bytes, executable.workspace_bytes(0)) < 3 * 30 * 34 * 128 * 2


def test_summed_taps_have_an_unrounded_gradient(device):
    """Sums of so many pixels are not exact in bf16."""
    case = Case(device, bfloat16)
    case.train(conv("w", case.integers("x", (16, 20, 20, 8)).upsample(2, 2), 8, square(3)))
    case.check({"fold_upsampling": True})


def test_an_upsampled_addend_is_read_in_the_epilogue(device):
    case = Case(device, float16)
    case.output(
        y=conv("w", case.integers("x", (2, 30, 34, 64)), 72) + case.integers("top", (2, 15, 17, 72)).upsample(2, 2)
    )
    assert len(case.check().steps()) == 1


@pytest.mark.parametrize("mode", [pytest.param("reflect", marks=pytest.mark.sanitize), "replicate", "circular"])
def test_padding_copies_only_the_border(device, mode):
    case = Case(device, bfloat16)
    y = conv("v", case.integers("x", (2, 30, 34, 24)), 32).extend(mode, 1, 2, 2, 1)
    case.train(conv("w", y, 32, square(3, padding=0)))
    assert not [step for step in copies(case.check(), 100_000) if step["segment"] == 0]
