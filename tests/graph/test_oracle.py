"""The other tests are only as good as the oracle and the checks around it."""

import ctypes
import dataclasses

import pytest
import torch
import torch.nn.functional as F

from support import Case, Window
from support.layers import conv, norm


def test_it_agrees_with_autograd() -> None:
    case = Case()
    window = Window((3, 2), (2, 1), (1, 2), (2, 0), (0, 1))
    y = norm("n", conv("w", case.normal("x", (2, 9, 8, 3)), 4, window)).relu()
    case.train(y.max_pool(Window.square(3, 2)).avg_pool(Window.square(2, 1)))
    x, w, gain, bias, dy = (value.node.ball.value.clone().requires_grad_() for value in case.inputs)

    z = F.conv2d(F.pad(x.permute(0, 3, 1, 2), (0, 1, 2, 0)), w.permute(0, 3, 1, 2), stride=(2, 1), dilation=(1, 2))
    z = F.batch_norm(z, None, None, gain, bias, training=True).relu()
    z = F.avg_pool2d(F.max_pool2d(z, 3, 2, 1), 2, 1, 1).permute(0, 2, 3, 1)
    wanted = z, *torch.autograd.grad(z, (x, w, gain, bias), dy)
    for name, want in zip(("y", "dx", "dw", "dn.gain", "dn.bias"), wanted, strict=True):
        torch.testing.assert_close(case.expected[name].ball.value, want, rtol=1e-11, atol=1e-11)


def test_integer_data_leave_no_slack() -> None:
    case = Case(dtype=torch.bfloat16)
    case.train(conv("w", case.integers("x", (2, 9, 8, 64)), 24, Window.square(3)).relu())
    assert not any(node.ball.radius.any() for node in case.expected.values())


def test_one_wrong_element_is_reported() -> None:
    case = Case(dtype=torch.bfloat16)
    case.output(y=conv("w", case.integers("x", (2, 9, 8, 64)), 24))
    node = case.expected["y"]
    node.ball = dataclasses.replace(node.ball, value=node.ball.value.clone())
    node.ball.value[1, 8, 7, 23] += 1
    with pytest.raises(AssertionError, match=r"(?s)1 of 3456 wrong.*\[1, 8, 7, 23\]: got"):
        case.check()


def test_a_plain_sum_of_squares_is_out_of_bounds() -> None:
    case = Case(dtype=torch.float16)
    x = case.input("x", 200 + case.randn((2000, 24)))
    low, high = x.batch_norm(None, None)[2].node.ball.ends(torch.float32)
    values = x.node.ball.value.float()
    naive = values.square().mean(0) - values.mean(0).square()
    assert ((naive < low) | (naive > high)).sum() > 12


@pytest.mark.parametrize(
    ("name", "offset", "message"), [("y", 48, "outside y"), ("y", -1, "outside y"), ("x", 5, "input x")]
)
def test_a_stray_write_is_reported(name: str, offset: int, message: str) -> None:
    case = Case(dtype=torch.float32)
    case.output(y=case.integers("x", (3, 4)).relu())
    executable = case.compile()

    class Faulty:
        def __getattr__(self, attribute: str) -> object:
            return getattr(executable, attribute)

        def run(self, *arguments: object) -> None:
            executable.run(*arguments)
            ctypes.memset(case.memory[name][0].pointer + offset, 1, 1)

    with pytest.raises(AssertionError, match=message):
        case.run(Faulty())
