"""What the oracle must allow for the Gram rewrite, which rounds the weights into which it folds the scale."""

from torch import Tensor, float16

from support.ball import ulp
from support.case import Case
from support.layers import conv, norm
from support.oracle import Node, Window, convolve, transposed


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
        self.weight_error = (
            ulp(float16 if case.tf32 else case.dtype) / 2 * (w * scale.nan_to_num(0).view(-1, 1, 1, 1)).abs()
        )

    def allow_forward(self) -> None:
        a = self.x.node.ball.value[:, :: self.window.stride[0], :: self.window.stride[1]]
        self.y.node.ball = self.y.node.ball.widen(convolve(centred(a).abs(), self.weight_error, Window()))

    def allow_backward(self, dx: Node, g: Tensor) -> None:
        dgrad = transposed(lambda x: convolve(x, self.weight_error, self.window), dx.shape)
        dx.ball = dx.ball.widen(dgrad(centred(g).abs()))
