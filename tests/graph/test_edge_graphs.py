"""Graphs with little or nothing to compute, and updates that could overtake their readers."""

import pytest
import torch

from support import Case, records
from support.layers import conv


def test_an_input_or_one_value_as_several_outputs() -> None:
    case = Case()
    x = case.normal("x", (3, 4), layout="planar")
    y = x.relu()
    case.output(same=x, flat=x.reshape(12), y=y, again=y, reshaped=y.reshape(2, 6))
    case.check()


def test_scalars() -> None:
    case = Case()
    case.train(case.normal("x", (3, 4)).sum(0, 2) * case.normal("scale", ()))
    case.check()


def test_gradients_that_are_zero_or_the_seed_itself() -> None:
    case = Case()
    case.normal("unused", (5,))
    case.train(case.normal("a", (3, 4)) + case.normal("b", (3, 4)))
    case.check()


def test_one_tensor_as_image_and_filter() -> None:
    case = Case()
    x = case.normal("x", (6, 6))
    case.train(x.conv(x).conv(x.transpose(1, 0)) + x)
    case.check(tolerance=1e-9)


def test_updates_that_swap_two_inputs() -> None:
    case = Case()
    a, b = case.normal("a", (600,)), case.normal("b", (600,))
    case.update(a, b)
    case.update(b, a)
    case.output(y=case.normal("x", (1,)))  # A plan needs one.
    case.check()


def test_an_update_that_reads_other_elements_of_its_target() -> None:
    case = Case()
    x, z = case.normal("x", (300, 300)), case.integers("z", (300, 300))
    case.update(x, x.transpose(1, 0) + x)
    case.update(z, conv("w", z, 300) + z)
    case.output(y=case.normal("other", (1,)))
    case.check()


def test_backward_sees_the_value_from_before_an_update() -> None:
    case = Case()
    x, state = case.normal("x", (5, 4)), case.normal("state", (4,))
    case.update(state, state + x.sum(0, 1))
    case.train(x * state)
    case.check()


def test_a_long_chain() -> None:
    case = Case()
    x = y = case.normal("x", (4, 3))
    for _ in range(500):
        y = (y * 0.999 + x).relu()
    case.train(y)
    case.check(tolerance=1e-9)


@pytest.mark.parametrize("a", ["bool", "uint8", "int32", "int64", "float16", "bfloat16", "float32", "float64"])
def test_types_promote_as_in_pytorch(a: str) -> None:
    for b in ("uint8", "int64", "float16", "bfloat16", "float32"):
        graph = records.Graph()
        total = records.pointwise("add", [graph.input("a", (1,), a), graph.input("b", (1,), b)])
        assert getattr(torch, total.dtype) == torch.promote_types(getattr(torch, a), getattr(torch, b))
