"""A weight gradient as the second stage of the dgrad that makes its wide operand."""

import pytest
import torch
from torch import bfloat16, float16

from support import Case
from support.layers import add_relu, conv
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
    if device != "cpu":
        assert [step["ops"].count("wgrad") for step in steps if "dgrad" in step["ops"]] == [len(narrow)]
