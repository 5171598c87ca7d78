import pytest
import torch
from torch import nn

import spotweld
from spotweld.nn import MLP
from support.modules import Precision, assert_matches, like, precisions

ACTIVATIONS = {"relu": nn.ReLU(), "sigmoid": nn.Sigmoid(), "gelu": nn.GELU(), "gelu_tanh": nn.GELU("tanh")}


def sequential(sizes, bias=True, activation="relu", last_activation=False):
    layers = []
    for i in range(1, len(sizes)):
        layers.append(nn.Linear(sizes[i - 1], sizes[i], bias))
        if activation != "none" and (last_activation or i < len(sizes) - 1):
            layers.append(ACTIVATIONS[activation])
    return nn.Sequential(*layers)


@precisions
@pytest.mark.parametrize(
    "options",
    [(True, "relu", False), (False, "none", False), (True, "sigmoid", True), (True, "gelu", False)],
    ids=str,
)
def test_mlp(precision, options):
    sizes = [48, 128, 64, 16]
    layer, plain = MLP(sizes, *options), sequential(sizes, *options)
    y = assert_matches(layer, like(plain), [torch.randn(200, 48)], precision, hidden_relus="relu" in options)
    assert y.dtype == precision.dtype


@precisions
def test_odd_widths_and_leading_axes(precision):
    sizes, options = [13, 66, 3], {"activation": "gelu_tanh", "last_activation": True}
    assert_matches(MLP(sizes, **options), like(sequential(sizes, **options)), [torch.randn(3, 35, 13)], precision)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_small_integers_are_exact_under_autocast(device, dtype):
    layer, plain = MLP([32, 64, 32, 8], device=device), sequential([32, 64, 32, 8]).double()
    for parameter in plain.parameters():
        parameter.data = torch.randint_like(parameter, -1, 2) * (torch.rand_like(parameter) < 0.2)
    layer.load_state_dict(plain.state_dict())
    x, seed = torch.randint(-2, 3, (40, 32)).double().requires_grad_(), torch.randint(-1, 2, (40, 8))
    ours = x.detach().to(device, torch.float32).requires_grad_()
    with torch.autocast(device, dtype):
        assert not spotweld.explain(layer, ours).unfused
        got, want = layer(ours), plain(x)
    assert got.dtype == dtype
    got = [got, *torch.autograd.grad(got, [ours, *layer.parameters()], seed.to(got))]
    want = [want, *torch.autograd.grad(want, [x, *plain.parameters()], seed.to(want))]
    torch.testing.assert_close(got, want, rtol=0, atol=0, check_device=False, check_dtype=False)


@pytest.mark.parametrize("shape", [(5,), (1, 5), (2, 3, 4, 5)], ids=str)
def test_any_leading_axes_in_fp32(shape):
    assert_matches(MLP([5, 7, 1]), like(sequential([5, 7, 1])), [torch.randn(shape)], Precision("cpu", torch.float32))


def test_it_is_a_sequential_with_the_same_initial_values():
    layer = MLP([5, 7, 3], activation="gelu")
    torch.manual_seed(0)
    plain = sequential([5, 7, 3], activation="gelu")
    torch.testing.assert_close(layer.state_dict(), plain.state_dict(), rtol=0, atol=0)
    x = torch.randn(2, 5)
    assert len(layer) == 3 and layer[:2][0] is layer[0]
    torch.testing.assert_close(layer[:2](x), plain[:2](x))


def test_an_input_without_a_gradient_costs_no_kernel():
    def products(x):
        (plan,) = spotweld.explain(MLP([5, 7, 3]), x).plans
        return sum(kernel.flops for kernel in plan.kernels)

    assert products(torch.randn(4, 5, requires_grad=True)) - products(torch.randn(4, 5)) == 2 * 4 * 5 * 7


def test_an_input_of_the_wrong_width():
    with pytest.raises(RuntimeError, match=r"4x6 and 5x7"):
        MLP([5, 7, 3])(torch.randn(4, 6))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((5, 7), TypeError, "sizes must be a sequence of integers"),
        (([5],), ValueError, "at least one more"),
        (([5, 0],), ValueError, r"sizes\[1\] must be positive"),
        (([5, 2.5],), TypeError, r"sizes\[1\] must be an integer"),
        (([5, 7], "relu"), TypeError, "bias must be True or False"),
        (([5, 7], True, "tanh"), ValueError, "got 'tanh'"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        MLP(*arguments)
