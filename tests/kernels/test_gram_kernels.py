"""The Gram rewrite in 16 bits rounds only its results, and the weights into which it folds the scale."""

import pytest
import torch
from torch import Tensor, bfloat16, float16

from support import Case, Window
from support.ball import ulp
from support.layers import add_relu, conv, norm
from support.marks import named, sanitized
from support.oracle import Node, convolve, transposed


def centred(x: Tensor) -> Tensor:
    return x - x.mean((0, 1, 2))


class Branch:
    """A 1x1 convolution and its norm. Where the scale is rounded into the weights, each is off by half an ulp."""

    def __init__(self, case: Case, name: str, shape: tuple[int, ...], filters: int, stride: int) -> None:
        self.window = Window.square(1, stride)
        self.x = case.input(name, case.randint((case.batch(shape[0]), *shape[1:])).relu())  # Not centred.
        raw = conv(f"{name}.w", self.x, filters, self.window)
        w = case.inputs[-1].node.ball.value
        self.y = norm(f"{name}.norm", raw)
        raw.node.dtype = case.real  # Its gradient is never stored, so it gets no allowance for rounding.
        scale = self.y.node.ball.value.std((0, 1, 2)) / raw.node.ball.value.std((0, 1, 2))
        self.weight_error = ulp(case.dtype) / 2 * (w * scale.nan_to_num(0).view(-1, 1, 1, 1)).abs()

    def allow_forward(self) -> None:
        a = self.x.node.ball.value[:, :: self.window.stride[0], :: self.window.stride[1]]
        self.y.node.ball = self.y.node.ball.widen(convolve(centred(a).abs(), self.weight_error, Window()))

    def allow_backward(self, dx: Node, g: Tensor) -> None:
        dgrad = transposed(lambda x: convolve(x, self.weight_error, self.window), dx.shape)
        dx.ball = dx.ball.widen(dgrad(centred(g).abs()))


@pytest.mark.parametrize(
    ("shape", "filters", "stride", "dtype"),
    named(
        ragged=sanitized((2, 9, 11, 24), 72, 1, bfloat16),
        odd=((2, 9, 11, 7), 35, 1, float16),
        strided=((2, 27, 28, 128), 256, 2, float16),
        deep=((8, 14, 14, 256), 1024, 1, bfloat16),
        large=((37, 56, 56, 64), 256, 1, bfloat16),
    ),
)
def test_gram(device: str, shape: tuple[int, ...], filters: int, stride: int, dtype: torch.dtype) -> None:
    case = Case(device, dtype)
    branch = Branch(case, "x", shape, filters, stride)
    y = add_relu("residual", branch.y)
    case.train(y)
    branch.allow_backward(case.expected["dx"], case.inputs[-1].node.ball.value * (y.node.ball.value > 0))
    case.check({"gram": True})


@pytest.mark.parametrize(("stride", "dtype"), named(plain=(1, float16), strided=(2, bfloat16)))
def test_two_grams_added(device: str, stride: int, dtype: torch.dtype) -> None:
    case = Case(device, dtype)
    a = Branch(case, "a", (2, 13, 14, 64), 136, 1)
    b = Branch(case, "b", (2, 13 * stride, 14 * stride, 72), 136, stride)
    a.allow_forward()
    b.allow_forward()
    case.train(a.y + b.y)
    for branch in (a, b):
        branch.allow_backward(case.expected[f"d{branch.x.name}"], case.inputs[-1].node.ball.value)
    case.check({"gram": True})
