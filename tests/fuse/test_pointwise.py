"""Activations, arithmetic and views."""

import copy
import itertools
import random

import pytest
import torch
from torch import nn
from torch.nn import functional

import spotweld
from support.comparison import Net, assert_one_plan, assert_same_step, check, check_mixed, randn, step, twins
from support.modules import disturb

ACTIVATIONS = [
    nn.Sigmoid(),
    nn.Tanh(),
    nn.GELU(),
    nn.GELU("tanh"),
    nn.SiLU(),
    nn.SiLU(inplace=True),
    nn.Hardswish(inplace=True),
    nn.Hardsigmoid(),
    nn.Softplus(),
    nn.Softplus(-2, 1),
    nn.Mish(inplace=True),
    nn.ReLU6(inplace=True),
    nn.Hardtanh(-3, 0.5),
    nn.LeakyReLU(0.2, inplace=True),
    nn.ELU(0.7),
    nn.ELU(inplace=True),
    nn.SELU(),
    nn.CELU(2.0, inplace=True),
    torch.sigmoid_,
    torch.tanh_,
    functional.relu6,
    functional.hardtanh_,
    functional.leaky_relu_,
]


class FrozenNorm(nn.Module):
    """As detection models write it."""

    def __init__(self, channels):
        super().__init__()
        for name in ("weight", "bias", "mean", "variance"):
            self.register_buffer(name, torch.ones(channels))

    def forward(self, x):
        weight, bias = self.weight.reshape(1, -1, 1, 1), self.bias.view(-1, 1, 1)
        mean, variance = self.mean[None, :, None, None], self.variance.unsqueeze(1).unsqueeze(2)
        scale = weight * (variance + 1e-5).rsqrt()
        return x * scale + (bias - mean * scale)


def squeeze_excite(channels):
    gate = nn.Sequential(nn.Conv2d(channels, 8, 1), nn.SiLU(), nn.Conv2d(8, channels, 1), nn.Sigmoid())
    return Net(lambda m, x: m.gate(x.mean((2, 3), keepdim=True)) * x, gate=gate)


@pytest.mark.parametrize("activation", [functional.softplus, functional.mish])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_exponentials_far_from_zero_and_under_autocast(device, activation, dtype):
    values = [-torch.inf, -6e4, -100, -30, -12, -1, 0, 9, 19, 21, 50, 100, 6e4, torch.inf, torch.nan]
    x, found = torch.tensor(values, device=device, dtype=dtype).requires_grad_(), []
    model = Net(lambda _, x: activation(-x.neg()))
    with torch.autocast(device, torch.float16, dtype == torch.float16):
        assert_one_plan(model, x)
        for y in (spotweld.fuse(copy.deepcopy(model))(x), model(x)):
            found.append([y, *torch.autograd.grad(y, x, torch.ones_like(y))])
    torch.testing.assert_close(
        *found, equal_nan=True, atol=1e-30, rtol=64 * torch.finfo(torch.float32).eps + torch.finfo(dtype).eps
    )


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda value: getattr(value, "__name__", str(value)))
def test_activations_also_at_their_kinks(activation):
    x = torch.cat([randn(40, grad=False) * 4, torch.tensor([-3.0, -1, 0, 0.5, 1, 3, 6])]).requires_grad_()
    model = Net(lambda m, x: m.activation(-x.neg()), activation=activation)
    if isinstance(activation, nn.Hardsigmoid):  # PyTorch's slope is fp32's 1/6.
        fused, plain = twins(model)
        assert_one_plan(fused, x)
        torch.testing.assert_close(step(fused, x), step(plain, x))
    else:
        check(model, x)
    assert spotweld.fuse(model)(torch.full((3,), torch.nan)).isnan().all()


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: (x - y) / (y * y + 1),
        lambda x, y: torch.div(torch.sub(y, x), torch.mul(x, x).add(0.5).sqrt()),
        lambda x, y: 2 - 3 * x + 1 / (1 + y * y) - x / 4,
        lambda x, y: (-x).mul_(y).sub_(y).div_(2).add_(1),
        lambda x, y: (x * x + 1).rsqrt_() * torch.reciprocal(y * y + 1),
        lambda x, y: y + y * x,
    ],
)
@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (3, 1, 1), (2, 1, 4, 1), (5,), (1,)], ids=str)
def test_arithmetic(function, shape):
    check(Net(lambda m, x, y: m.f(x, y), f=function), randn(2, 3, 4, 5), randn(*shape))


def test_results_have_pytorchs_strides():
    rng = random.Random(0)

    def operand():
        shape = [rng.choice([1, size, size]) for size in (2, 3, 4, 3)][rng.choice([0, 0, 0, 1, 2]) :]
        order = rng.sample(range(len(shape)), len(shape))
        x = torch.empty_permuted(shape, order, dtype=torch.float64).normal_()
        return (x[..., :1].expand(shape) if rng.random() < 0.1 else x).requires_grad_()

    fused, plain = twins(Net(lambda _, x, y: (x * y).tanh() + 1))
    for _ in range(60):
        x, y = operand(), operand()
        assert_same_step(fused, plain, x, y)
    assert_one_plan(fused, x, y)


def test_types_promote_as_in_pytorch():
    model = spotweld.fuse(Net(lambda _, x, y: ((x * y + 2).relu(), x.neg().mul_(y))))
    floats = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    for first, second in itertools.product(floats, [*floats, torch.int8, torch.bool]):
        x, y = torch.randint(-4, 5, (2, 5)).to(first), torch.randint(-2, 3, (5,)).to(second)
        assert_one_plan(model, x, y)
        torch.testing.assert_close(model(x, y), model.function(None, x, y), rtol=0, atol=0)


@pytest.mark.parametrize("autocast", [True, False])
def test_a_hand_written_frozen_norm_folds_into_the_convolution(autocast):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), FrozenNorm(8), nn.ReLU(), nn.Conv2d(8, 8, 1))
    x = torch.randn(2, 3, 6, 5)
    with torch.autocast("cpu", enabled=autocast):
        (plan,) = spotweld.explain(model, x).plans
    ops = next(kernel.ops for kernel in plan.kernels if "conv" in kernel.ops)
    assert "relu" in ops and {"mul", "fma"}.isdisjoint(ops), ops
    check(model, x.double().requires_grad_())


@pytest.mark.parametrize("batch", [1, 3])
def test_squeeze_excite(batch):
    check(nn.Sequential(nn.Conv2d(3, 4, 1), squeeze_excite(4)), randn(batch, 3, 4, 5))


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.conv(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1).relu() + x,
        lambda m, x: torch.conv2d(torch.permute(x, (0, -1, 1, 2)), m.conv.weight.permute([1, 0, 3, 2])),
        lambda m, x: m.conv(x.permute(0, 3, 1, 2)).flatten(2).permute(dims=(0, 2, 1)),
        lambda m, x: m.conv(x.reshape(2, 4, 3, 5)) * m.conv.bias[:, None, None],
        lambda m, x: m.conv(x.view(-1, 4, 1, 1)).squeeze((2, 3)).relu_(),
    ],
)
def test_views_that_are_only_read(function):
    check(Net(function, conv=nn.Conv2d(4, 4, 1)), randn(2, 3, 5, 4))


def written_base(m, x):
    y = m.norm(x)
    flat = y.flatten(1)
    y.relu_()
    return flat * 2


def written_view(m, x):
    y = m.norm(x)
    y.permute(0, 2, 3, 1).flatten(1, 2).mul_(2)
    return y + 1


def updated_statistic(m, x):
    mean = m.norm.running_mean.view(-1, 1, 1)
    return m.norm(x) - mean


@pytest.mark.parametrize("function", [written_base, written_view, updated_statistic])
def test_a_view_sees_writes(function):
    plans, unfused = check_mixed(Net(function, norm=nn.BatchNorm2d(3)), randn(2, 3, 4, 5))
    assert plans and unfused


def test_a_returned_view_shares_its_memory():
    model = spotweld.fuse(Net(lambda m, x: (m.norm(x).relu(), x.flatten(1).unsqueeze(0)), norm=nn.BatchNorm2d(3)))
    x = torch.randn(2, 3, 4, 5)
    assert model(x)[1].data_ptr() == x.data_ptr()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.relu() * x[0].t(),
        lambda x: x[:1].relu().mul_(x),
        lambda x: x.relu().permute(0, 2, 1).view(-1),
        lambda x: x.relu().permute(0, 1, 1),
        lambda x: x.relu() - (x > 0),
        lambda x: functional.hardtanh(x + 1, 1, -1),
        lambda x: functional.gelu(x + 1, approximate="cubic"),
    ],
)
def test_bad_operands_get_pytorchs_error(function):
    x = randn(2, 3, 4)
    with pytest.raises(Exception) as want:
        function(x)
    with pytest.raises(want.type) as got:
        spotweld.fuse(Net(lambda m, x: m.f(x), f=function))(x)
    assert str(got.value) == str(want.value)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_smooth_ops_under_autocast(device, dtype):
    body = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), FrozenNorm(16), nn.GELU(), nn.Conv2d(16, 16, 1), nn.Tanh())
    model = disturb(nn.Sequential(body, squeeze_excite(16), Net(lambda _, x: 1 / (x + 2) + (x + 3).rsqrt())))
    x = torch.randn(4, 16, 8, 8)
    want = step(copy.deepcopy(model).double(), x.double().requires_grad_())
    model, x = model.to(device), x.to(device).requires_grad_()
    with torch.autocast(device, dtype):
        plain = model(x)
        assert_one_plan(spotweld.fuse(model), x)
        got = step(model, x)
    assert got["outputs"][0].dtype == plain.dtype
    for ours, exact in zip(*([*r["outputs"], *r["grads"].values()] for r in (got, want)), strict=True):
        assert (ours.cpu() - exact).norm() <= 4 * torch.finfo(dtype).eps * exact.norm()
