"""Norms along the channels, and softmax, take one launch in each direction."""

import pytest
from torch import bfloat16, float16, float32

from fuzzing.choices import tile_rank
from support import Case
from support.layers import add_relu, conv, group_norm
from support.marks import named, sanitized

MATRICES = named(
    short=sanitized((5, 7, 24), bfloat16),
    ragged=((3, 37, 392), float16),
    halves=((41, 100), float32),
    odd=sanitized((3, 11, 197), bfloat16),
    two=((9, 2), float32),
    long=sanitized((5, 4104), bfloat16),
    more_rows_than_threads=((70001, 96), bfloat16),
)


def cut(case, shape):
    return (case.batch(shape[0]), *shape[1:])


def check(case, rank):
    with tile_rank(rank):
        steps = case.check(may_spill=rank > 0).steps()
    if case.device != "cpu":
        assert [step["segment"] for step in steps if "rowwise" in step["name"]] == [0, 1]


@pytest.mark.parametrize("rank", [0, 3])
@pytest.mark.parametrize(("shape", "dtype"), MATRICES)
def test_layer_norm(device, shape, dtype, rank):
    case = Case(device, dtype)
    case.train(group_norm("norm", case.normal("x", cut(case, shape)), None))
    check(case, rank)


@pytest.mark.parametrize("rank", [0, 5])
@pytest.mark.parametrize(("shape", "dtype"), MATRICES[1:])
def test_softmax(device, shape, dtype, rank):
    case = Case(device, dtype)
    case.train(case.input("x", 50 + 4 * case.randn(cut(case, shape))).softmax(len(shape) - 1))
    check(case, rank)


@pytest.mark.parametrize("layout", ["dense", "sliced", "misaligned"])
def test_between_products_with_a_wide_residual_and_a_mask(device, layout):
    case = Case(device, bfloat16)
    x = case.integers("stream", (3, 9, 11, 72), float32, layout) + conv("w1", case.integers("x", (3, 9, 11, 64)), 72)
    case.train(conv("w2", add_relu("residual", group_norm("norm", x, None)).cast(bfloat16), 64))
    check(case, 0)
