"""The Gram rewrite in 16 bits or TF32 rounds only its results, and the weights into which it folds the scale."""

import pytest
import torch
from torch import bfloat16, float16, float32

from support import Case
from support.gram import Branch
from support.layers import add_relu
from support.marks import named, sanitized


@pytest.mark.parametrize(
    ("shape", "filters", "stride", "dtype"),
    named(
        ragged=sanitized((2, 9, 11, 24), 72, 1, bfloat16),
        odd=((2, 9, 11, 7), 35, 1, float16),
        strided=((2, 27, 28, 128), 256, 2, float16),
        tf32=((2, 27, 28, 40), 136, 2, float32),
        deep=((8, 14, 14, 256), 1024, 1, bfloat16),
        large=((37, 56, 56, 64), 256, 1, bfloat16),
    ),
)
def test_gram(device: str, shape: tuple[int, ...], filters: int, stride: int, dtype: torch.dtype) -> None:
    case = Case(device, dtype, tf32=dtype == float32)
    branch = Branch(case, "x", shape, filters, stride)
    y = add_relu("residual", branch.y)
    case.train(y)
    branch.allow_backward(case.expected["dx"], case.inputs[-1].node.ball.value * (y.node.ball.value > 0))
    case.check({"gram": True})


@pytest.mark.parametrize(("stride", "dtype"), named(plain=(1, float16), strided=(2, bfloat16), tf32=(2, float32)))
def test_two_grams_added(device: str, stride: int, dtype: torch.dtype) -> None:
    case = Case(device, dtype, tf32=dtype == float32)
    a = Branch(case, "a", (2, 13, 14, 64), 136, 1)
    b = Branch(case, "b", (2, 13 * stride, 14 * stride, 72), 136, stride)
    a.allow_forward()
    b.allow_forward()
    case.train(a.y + b.y)
    for branch in (a, b):
        branch.allow_backward(case.expected[f"d{branch.x.name}"], case.inputs[-1].node.ball.value)
    case.check({"gram": True})


def test_in_tf32_the_statistics_are_those_of_the_rounded_operands(device: str) -> None:
    """Otherwise rounding a constant channel would move the result by a good part of its spread, which is tiny."""
    case = Case(device, float32, tf32=True)
    data = case.randint((2, 9, 11, 8)) / 64
    data[..., :4] = 1 + 0.4 * 2**-10
    y, _, _ = case.input("x", data).conv(case.input("w", torch.ones(8, 8))).batch_norm(None, None)
    case.output(mean=y.mean(0, 3))
    case.check({"gram": True}, tolerance=1e-3)
