"""Norms that take their statistics within each sample."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import spotweld
from spotweld._fuse.lowering.ops import group_norms
from support.comparison import EXACT, Net, assert_same_step, check, check_mixed, randn, step, twins
from support.h100 import plan_for_h100
from support.modules import assert_matches, disturb, halves, image, like

INSTANCE_NORMS = {3: nn.InstanceNorm1d, 4: nn.InstanceNorm2d, 5: nn.InstanceNorm3d}
SHAPES = [(2, 6, 5), (2, 6, 3, 4), (1, 6, 3, 4), (2, 6, 2, 3, 2)]


def in_both_formats(*shape):
    return randn(*shape), randn(shape[0], *shape[2:], shape[1]).movedim(-1, 1)


def over_channels(norm):
    return Net(lambda m, x: m.norm(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2), norm=norm)


@pytest.mark.parametrize("shape", [(4, 6), (2, 6, 1, 1), *SHAPES], ids=str)
@pytest.mark.parametrize(("groups", "affine"), [(1, True), (2, True), (3, False)])
def test_group_norm(shape, groups, affine):
    for x in in_both_formats(*shape):
        check(nn.GroupNorm(groups, 6, 1e-3, affine), x)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize(
    ("affine", "tracks", "momentum"), [(False, False, 0.1), (True, True, 0.3), (False, True, None)]
)
def test_instance_norm(shape, affine, tracks, momentum):
    norm = INSTANCE_NORMS[len(shape)](6, 1e-3, momentum, affine, tracks)
    for x in (*in_both_formats(*shape), randn(*shape[1:])):
        for training in (True, False):
            check(nn.Sequential(copy.deepcopy(norm), nn.LeakyReLU()).train(training), x)


def test_batch_norm_of_volumes():
    for x in in_both_formats(2, 6, 2, 3, 2):
        for training in (True, False):
            check(nn.Sequential(nn.BatchNorm3d(6), nn.ReLU()).train(training), x)


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: F.layer_norm(x, (4,), m.gain, m.bias),
        lambda m, x: F.layer_norm(x, [3, 4], eps=0.1),
        lambda m, x: torch.layer_norm(x, x.shape, x * 2),
        lambda m, x: F.rms_norm(x, (4,), m.gain),
        lambda m, x: F.rms_norm(x, (6, 3, 4), eps=0.1),
        lambda m, x: F.normalize(x * 2),
        lambda m, x: F.normalize(x.relu() * (x > 1), dim=-1) * m.gain,  # Some of its vectors are zero.
        lambda m, x: F.normalize(x * 2, eps=5),
        lambda m, x: torch.group_norm(x, 3),
        lambda m, x: torch.instance_norm(x, None, None, None, None, True, 0.1, 1e-3, False),
    ],
)
def test_functions(function):
    for x in in_both_formats(2, 6, 3, 4):
        check(Net(function, gain=nn.Parameter(randn(4)), bias=nn.Parameter(randn(4))), x)


@pytest.mark.parametrize("name", ["GroupNormAct", "GroupNorm1Act", "LayerNormAct2d", "LayerNorm2d"])
def test_timms_norms(name):
    from timm.layers import norm, norm_act

    make = getattr(norm_act, name, None) or getattr(norm, name)
    check(nn.Sequential(nn.Conv2d(3, 32, 1), make(32), nn.Conv2d(32, 4, 3)), randn(2, 3, 5, 4))


@halves
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        partial(nn.GroupNorm, 4, 16),
        partial(nn.InstanceNorm2d, 16, affine=True),
        lambda: over_channels(nn.LayerNorm(16)),
    ],
    ids=["group", "instance", "layer"],
)
def test_between_convolutions(precision, autocast, make, any_speed):
    conv = partial(nn.Conv2d, 16, 16, 3, padding=1, bias=False)
    model = disturb(nn.Sequential(conv(), make(), nn.SiLU(), conv()))
    reference = like(copy.deepcopy(model))
    assert_matches(spotweld.fuse(model), reference, [image(3, 16, 9, 7)], precision, autocast=autocast)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_default_eps_of_an_rms_norm(dtype):
    x, norm = (torch.randn(3, 8) * 1e-3).to(dtype), nn.RMSNorm(8, dtype=dtype)
    torch.testing.assert_close(spotweld.fuse(copy.deepcopy(norm), strict=True)(x), norm(x))


def test_a_large_mean_over_a_million_pixels(device, any_speed):
    x = 1e5 + torch.randn(1, 2, 1024, 1024, device=device)
    y = spotweld.fuse(nn.GroupNorm(1, 2).to(device), strict=True)(x)
    # A multiply-add rounds at the size of x.
    torch.testing.assert_close(y.double(), F.group_norm(x.double(), 1), rtol=0, atol=2 * 1e5 * torch.finfo().eps)
    assert abs(y.double().std().item() - 1) < 1e-3


@pytest.mark.parametrize("make", [partial(nn.GroupNorm, 2, 6), partial(nn.InstanceNorm2d, 6)])
def test_an_operand_that_pytorch_copies_may_be_overwritten(make):
    """PyTorch 2.11 saves a dense copy. In later versions a group norm saves the operand, and would raise."""
    x, (fused, plain) = randn(2, 6, 4, 4), twins(nn.Sequential(make(), nn.SiLU()))
    y = fused(strided := (x * 1).mT)
    strided.zero_()
    torch.testing.assert_close(*[torch.autograd.grad(each.square().sum(), x) for each in (y, plain(x.mT))], **EXACT)


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda _, x: F.group_norm(x, 4), (2, 6, 3)),
        (lambda _, x: F.group_norm(x, 6), (1, 6)),
        (lambda _, x: F.group_norm(x, 2, x[0, :3, 0]), (2, 6, 3)),
        (lambda _, x: F.group_norm(x, 2, x[0, :, 0].float()), (2, 6, 3)),
        (lambda _, x: F.instance_norm(x), (2, 6, 1)),
        (lambda _, x: F.instance_norm(x, use_input_stats=False), (2, 6, 3)),
        (lambda _, x: F.layer_norm(x, (6,)), (2, 6, 3)),
        (lambda _, x: F.layer_norm(x, (3,), x[0, 0, :1]), (2, 6, 3)),
        (lambda _, x: F.normalize(x * 2, dim=3), (2, 6, 3)),
    ],
)
def test_errors_are_pytorchs(function, shape):
    errors = []
    for model in twins(Net(function)):
        with pytest.raises((IndexError, RuntimeError, ValueError)) as error:
            model(randn(*shape))
        errors.append((error.type, str(error.value)))
    assert errors[0] == errors[1]


def test_an_empty_batch_and_another_p_stay_in_pytorch():
    assert check_mixed(nn.GroupNorm(2, 6), randn(0, 6, 3)) == ([], ["group_norm"])
    assert check_mixed(Net(lambda _, x: F.normalize(x, 1)), randn(2, 6, 3)) == ([], ["normalize"])


def test_some_gradients_and_second_derivatives():
    fused, plain = twins(nn.Sequential(nn.Conv2d(3, 6, 1), nn.GroupNorm(2, 6), nn.SiLU(), nn.InstanceNorm2d(6)))
    x, results = randn(2, 3, 4, 4), []
    for model in (fused, plain):
        loss = model(x).sin().sum()
        some = [torch.autograd.grad(loss, leaf, retain_graph=True) for leaf in (model[1].bias, model[1].weight, x)]
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        results.append([*some, torch.autograd.grad(slope.square().sum(), model[0].weight)])
    torch.testing.assert_close(*results, **EXACT)


def test_under_the_compiler(plans):
    layers = nn.Conv2d(3, 6, 1), nn.GroupNorm(2, 6), nn.InstanceNorm2d(6, track_running_stats=True)
    fused, plain = twins(nn.Sequential(*layers, nn.LayerNorm(4), nn.Softmax(1), nn.Conv2d(6, 2, 1)))
    x = randn(2, 3, 4, 4)
    fused.compile(backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(step(fused, x), step(plain, x), **EXACT)
    assert len(plans) == 1
    assert_same_step(fused.eval(), plain.eval(), x)


@pytest.mark.parametrize("is_input", [False, True])
def test_an_fp32_result_before_a_16_bit_convolution_is_never_written(monkeypatch, is_input):
    """CUDA's autocast gives a group norm's result in fp32."""
    plan_for_h100(monkeypatch)
    monkeypatch.setattr(group_norms, "rehearse", lambda *_: (torch.float32, (0, 1, 2, 3)))
    conv = partial(nn.Conv2d, 64, 64, 3, padding=1, bias=False)
    model = nn.Sequential(nn.Identity() if is_input else conv(), nn.GroupNorm(8, 64), nn.SiLU(), conv())
    x = torch.empty(4, 64, 64, 64, dtype=torch.bfloat16, memory_format=torch.channels_last, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        (plan,) = spotweld.explain(model.to(memory_format=torch.channels_last), x).plans
    steps = [step for step in plan.kernels if {"conv", "dgrad", "wgrad"}.isdisjoint(step.ops)]
    passes = [(step.backward, round(step.bytes / x.nbytes)) for step in steps]
    # The epilogues take the sums. Only an input needs a pass for them, which also saves a copy of it.
    assert [each for each in passes if each[1]] == [(False, 2)] * (1 + is_input) + [(True, 3)]
