"""A result is never much less accurate than PyTorch's in the same types, and `verify` would notice."""

import copy
import itertools

import pytest
import torch
from torch import bfloat16, float16, nn
from torch.nn import functional
from torchvision.ops import FrozenBatchNorm2d

import spotweld
from spotweld._fuse import calls
from spotweld._fuse.lowering.builder import Builder
from spotweld._fuse.lowering.ops import LOWERINGS
from spotweld._fuse.primitives.norm import STATE
from support.comparison import Net


def exact_randn(*shape):
    """Values that every floating-point type holds."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).bfloat16().half().float()


def conv(inputs=8, outputs=8, size=3, bias=True):
    return nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=bias)


def results(model, x, dtype, loss_scale):
    x = x.clone().requires_grad_(bool(loss_scale))
    with torch.autocast(x.device.type, dtype, dtype is not None), torch.set_grad_enabled(bool(loss_scale)):
        y = model(x)
    if not loss_scale:
        return {"y": y}
    y.backward(exact_randn(y.numel()).view(y.shape).to(y) * loss_scale)
    return {"y": y.detach(), "x": x.grad} | {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


def assert_as_accurate(model, x, device, dtype=float16, loss_scale=0, floor=3e-3, **options):
    model, x = model.to(device), x.to(device).contiguous(memory_format=torch.channels_last)
    exact = results(copy.deepcopy(model).double(), x.double(), None, loss_scale)
    plain = results(copy.deepcopy(model), x, dtype, loss_scale)
    with torch.autocast(device, dtype):
        assert not spotweld.explain(spotweld.fuse(model, **options), x).unfused
    for name, got in results(model, x, dtype, loss_scale).items():
        ours, theirs = ((y - exact[name]).norm() / exact[name].norm() for y in (got, plain[name]))
        assert got.dtype == plain[name].dtype and ours <= 3 * theirs + floor, name


def layer_scale():
    gamma = nn.Parameter(torch.full((64, 1, 1), 1e-6))
    parts = {"widen": conv(64, 256, 1), "narrow": conv(256, 64, 1), "gamma": gamma}
    return Net(lambda m, x: x + m.narrow(functional.gelu(m.widen(x))) * m.gamma, **parts)


def dead_channel():
    model = nn.Sequential(conv(bias=False), nn.BatchNorm2d(8, eps=1e-12)).eval()
    nn.init.zeros_(model[1].running_var)
    nn.init.constant_(model[1].bias, 0.5)
    return model


def pascals(follower):
    std, mean = (nn.Buffer(torch.full((8, 1, 1), value)) for value in (1000.0, 101325.0))
    parts = {"conv": conv(), "other": conv(), "norm": nn.BatchNorm2d(8), "std": std, "mean": mean}
    model = Net(lambda m, x: m.follower(m, m.conv(x) * m.std + m.mean, x), follower=follower, **parts)
    return model.requires_grad_(False)


def test_a_small_layer_scale(device):
    assert_as_accurate(layer_scale(), exact_randn(2, 64, 4, 4), device, loss_scale=4096)


def test_a_dead_channel(device):
    assert_as_accurate(dead_channel(), torch.zeros(2, 8, 4, 4), device)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(("gain", "loss_scale"), [(1e-6, 256), (3e3, 2**-10)])
def test_extreme_gains_in_a_residual_block(device, gain, loss_scale, training):
    """Frozen, the scales go into the filters of the forward sum and of the dgrads. In training, Gram's do."""

    def branch():
        norm = nn.BatchNorm2d(32)
        nn.init.constant_(norm.weight, gain).data[1::2] /= 100
        return nn.Sequential(conv(16, 32, 1, bias=False), norm.train(training).requires_grad_(training))

    model = Net(lambda m, x: m.a(x) + m.b(x), a=branch(), b=branch())
    assert_as_accurate(model, exact_randn(4, 16, 6, 6), device, loss_scale=loss_scale, rewrites={"gram": True})


def test_a_huge_scale_on_a_dead_channel_spares_the_others(device):
    def branch():
        layer, norm = conv(16, 32, 1, bias=False), nn.BatchNorm2d(32, eps=1e-12).eval().requires_grad_(False)
        norm.running_var[3], layer.weight.data[3] = 0, 0
        return nn.Sequential(layer, norm)

    model = Net(lambda m, x: m.a(x) + m.b(x), a=branch(), b=branch())
    assert_as_accurate(model, exact_randn(4, 16, 6, 6), device, loss_scale=2**-8)


FOLLOWERS = {
    "avg_pool": lambda m, h, x: functional.avg_pool2d(h, 2),
    "max_pool": lambda m, h, x: functional.max_pool2d(h.relu(), 2),
    "mean": lambda m, h, x: h.mean((2, 3)),
    "norm": lambda m, h, x: m.norm(h),
    "residual": lambda m, h, x: h + m.other(x),
    "view": lambda m, h, x: h.flatten(1) * 2,
}


@pytest.mark.parametrize("dtype", [float16, bfloat16])
@pytest.mark.parametrize("follower", FOLLOWERS)
def test_a_promoted_value_keeps_its_range_and_digits(device, follower, dtype):
    assert_as_accurate(pascals(FOLLOWERS[follower]), exact_randn(2, 8, 4, 4), device, dtype, floor=1e-6)


@pytest.mark.parametrize("dtype", [float16, bfloat16])
def test_frozen_norms_between_convolutions_cost_no_more_than_eval_norms(dtype):
    def bytes_moved(norm):
        def block():
            body = nn.Sequential(conv(bias=False), norm(), nn.ReLU(True), conv(bias=False), norm())
            return Net(lambda m, x: m.body(x).add_(x).relu_(), body=body)

        model = nn.Sequential(conv(), norm(), nn.ReLU(), block(), block(), conv()).to(memory_format=torch.channels_last)
        with torch.autocast("cpu", dtype):
            (plan,) = spotweld.explain(model, torch.randn(2, 8, 32, 32)).plans
        return sum(kernel.bytes for kernel in plan.kernels)

    assert bytes_moved(lambda: FrozenBatchNorm2d(8)) == bytes_moved(
        lambda: nn.BatchNorm2d(8).eval().requires_grad_(False)
    )


@pytest.mark.parametrize("activation", [nn.ReLU, nn.LeakyReLU, nn.Hardsigmoid, nn.Sigmoid, nn.Tanh, nn.SiLU, nn.GELU])
def test_activations_at_their_kinks_and_beyond(device, activation):
    values = torch.tensor([torch.nan, torch.inf, -torch.inf, 0, 3, -3, 2.5, -2.5, 6, 1], device=device)
    plain = Net(lambda m, x: m.activation(x * 1), activation=activation())
    found = []
    for model in (spotweld.fuse(copy.deepcopy(plain)), plain):
        x = values[activation is nn.GELU and 3 :].double().requires_grad_()  # PyTorch's GELUs differ at infinity.
        found.append((y := model(x), torch.autograd.grad(y.sum(), x)))
    torch.testing.assert_close(*found, equal_nan=True, rtol=1e-7, atol=1e-9)


def test_a_norms_strides_are_pytorchs(device):
    shapes = [(4, 6), (4, 6, 5), (4, 1, 5), (4, 6, 1), (2, 6, 3, 5), (2, 1, 3, 5), (2, 6, 1, 1), (1, 6, 3, 1)]
    for shape, dtype, training in itertools.product(shapes, (torch.float32, bfloat16), (True, False)):
        norm = (nn.BatchNorm2d if len(shape) == 4 else nn.BatchNorm1d)(shape[1]).to(device).train(training)
        for order, step in itertools.product(itertools.permutations(range(len(shape))), (1, 2)):
            memory = torch.randn([shape[axis] * step for axis in order], device=device, dtype=dtype)
            x = memory[(slice(None, None, step),) * len(shape)].permute(
                [order.index(axis) for axis in range(len(shape))]
            )
            # Only the lowering is asked, since each layout would compile kernels of its own.
            assert planned_strides(norm, x) == norm(x).stride(), (shape, x.stride(), dtype, training)


def planned_strides(norm, x):
    tensors = [x, *(getattr(norm, name) for name in STATE)]
    builder = Builder(tensors, x.device)
    return LOWERINGS[calls.batch_norm_layer](builder, norm, *map(builder.value, range(len(tensors)))).strides


def test_behind_a_norm_of_one_channel(device):
    plain = nn.Sequential(nn.Conv2d(3, 1, 3), nn.BatchNorm2d(1), nn.Conv2d(1, 4, 1)).to(device, float16)
    plain[0].to(memory_format=torch.channels_last)
    x = exact_randn(2, 3, 6, 6).to(device, float16)
    assert spotweld.fuse(copy.deepcopy(plain))(x).stride() == plain(x).stride()


def fold_into_fp16(monkeypatch, scale):
    """Rounds each filter as it would be with the scale in it."""
    plain = Builder.add

    def add(b, op, *operands, **parameters):
        if op == "conv":
            folded = plain(b, "cast", plain(b, "mul", operands[1], scale, dtype="float32"), dtype="float16")
            operands = operands[0], plain(b, "div", folded, scale, dtype="float16")
        return plain(b, op, *operands, **parameters)

    monkeypatch.setattr(Builder, "add", add)


@pytest.mark.parametrize(
    ("build", "x", "scale"),
    [(layer_scale, exact_randn(2, 64, 4, 4), 1e-6), (dead_channel, torch.zeros(2, 8, 4, 4), 1e6)],
)
def test_verify_finds_a_scale_that_is_folded_into_fp16(monkeypatch, build, x, scale):
    with torch.autocast("cpu", float16):
        spotweld.verify(build(), x)
        fold_into_fp16(monkeypatch, scale)
        with pytest.raises(spotweld.Error, match="differs from PyTorch"):
            spotweld.verify(build(), x)


@pytest.mark.parametrize("dtype", [float16, bfloat16])
def test_verify_finds_a_promoted_value_in_16_bits(monkeypatch, dtype):
    model, x, plain = pascals(FOLLOWERS["avg_pool"]), exact_randn(2, 8, 4, 4), Builder.add

    def add(b, op, *operands, **parameters):
        if op == "avg_pool":
            operands = [plain(b, "cast", *operands, dtype=dtype)]
        result = plain(b, op, *operands, **parameters)
        return plain(b, "cast", result, dtype="float32") if op == "avg_pool" else result

    with torch.autocast("cpu", dtype):
        spotweld.verify(model, x)
        monkeypatch.setattr(Builder, "add", add)
        with pytest.raises(spotweld.Error, match="the result of avg_pool2d"):
            spotweld.verify(model, x)


@pytest.mark.parametrize("activation", [torch.sigmoid, functional.silu, functional.gelu, functional.mish])
def test_an_activation_in_fp32_is_about_as_exact_as_pytorchs(device, activation, any_speed):
    def errors(model):
        got, want = ((y := f(z), *torch.autograd.grad(y.sum(), z)) for f, z in ((model, x), (activation, x.double())))
        return [((ours - exact) / exact.abs().clamp(min=1)).abs().max() for ours, exact in zip(got, want, strict=True)]

    x = torch.cat([torch.linspace(-12, 12, 2**16), torch.logspace(-30, 18, 500), -torch.logspace(-30, 18, 500)])
    x = x.to(device).requires_grad_()
    fused = spotweld.fuse(Net(lambda _, z: activation(z * 1)), strict=True)
    assert len(spotweld.explain(fused, x).plans) == 1
    for ours, theirs in zip(errors(fused), errors(activation), strict=True):
        assert ours <= max(2 * theirs, 4 * torch.finfo().eps)
