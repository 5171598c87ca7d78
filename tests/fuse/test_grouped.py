"""Depthwise and grouped convolutions."""

import copy
import random

import pytest
import torch
from torch import nn

import spotweld
from spotweld._fuse.lowering.speed import SLOWER
from support.comparison import check, randn
from support.h100 import plan_for_h100
from support.modules import assert_matches, disturb, image, like, precisions

GROUPS = [(1, 1), (1, 1), (1, 1), (1, 3), (2, 1), (4, 4), (3, 2), (8, 8)]  # The inputs and outputs of each.
FORMATS = {1: [], 2: [torch.channels_last], 3: [torch.channels_last_3d]}


def random_layer(seed):
    """With an input, each in any format."""
    rng = random.Random(seed)
    axes, groups, (inputs, outputs) = rng.choice([1, 2, 2, 3]), rng.choice([8, 16]), rng.choice(GROUPS)
    size, stride, dilation, padding = ([rng.randint(1, limit) for _ in range(axes)] for limit in (4, 2, 2, 2))
    kind = getattr(nn, f"{rng.choice(['Conv', 'Conv', 'ConvTranspose'])}{axes}d")
    layer = kind(groups * inputs, groups * outputs, size, stride, padding, dilation=dilation, groups=groups)
    first, second = (rng.choice([torch.contiguous_format, *FORMATS[axes]]) for _ in "wx")
    x = randn(2, groups * inputs, *[rng.randint(6, 8) for _ in range(axes)])
    return layer.to(memory_format=first), x.contiguous(memory_format=second)


@pytest.mark.parametrize("seed", range(40))
def test_any_options(seed):
    check(*random_layer(seed))


@pytest.mark.parametrize("seed", range(16))
def test_the_format_in_16_bits(device, seed, any_speed):
    layer, x = (each.to(device, torch.bfloat16) for each in random_layer(seed))
    with torch.no_grad():
        assert spotweld.explain(layer, x).plans
        want, got = layer(x), spotweld.fuse(layer)(x)
    assert got.stride() == want.stride()
    torch.testing.assert_close(got, want, atol=0.03, rtol=0.02)


def unit(inputs, outputs, size=1, stride=1, groups=1, activation=nn.ReLU):
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), activation())


@precisions
@pytest.mark.parametrize("options", [(3, 1, 64), (5, 2, 64), (3, 2, 16)], ids=["3x3", "5x5", "groups"])
@pytest.mark.parametrize("training", [True, False])
def test_before_a_norm(precision, options, training, any_speed):
    plain = disturb(unit(64, 64, *options, nn.SiLU)).train(training)
    fused, narrow = spotweld.fuse(copy.deepcopy(plain)), precision.dtype != torch.float64
    assert_matches(fused, like(plain), [image(4, 64, 14, 11)], precision, autocast=narrow)


@precisions
@pytest.mark.parametrize("stride", [1, 2])
def test_behind_a_gram_norm(precision, stride, any_speed):
    plain = disturb(nn.Sequential(unit(16, 96, activation=nn.SiLU), nn.Conv2d(96, 96, 3, stride, 1, groups=96)))
    fused, narrow = spotweld.fuse(copy.deepcopy(plain), rewrites={"gram": True}), precision.dtype != torch.float64
    assert_matches(fused, like(plain), [image(4, 16, 14, 11)], precision, autocast=narrow)


def test_a_smooth_activation_behind_a_gram_norm_is_its_prologue(monkeypatch):
    plan_for_h100(monkeypatch)
    model = nn.Sequential(unit(16, 24), unit(24, 144, activation=nn.SiLU), unit(144, 144, 3, 1, 144))
    with torch.autocast("cpu", torch.bfloat16):
        (plan,) = spotweld.explain(model.to(memory_format=torch.channels_last), image(64, 16, 56, 56).bfloat16()).plans
    assert ["depthwise" in kernel.name for kernel in plan.kernels if "silu" in kernel.ops] == [True, True]


def test_backward_is_one_kernel_with_the_norms_pass(monkeypatch):
    plan_for_h100(monkeypatch)
    model = nn.Sequential(unit(16, 64), unit(64, 64, 3, 1, 64), unit(64, 16)).to(memory_format=torch.channels_last)
    with torch.autocast("cpu", torch.bfloat16):
        (plan,) = spotweld.explain(model, image(64, 16, 56, 56).bfloat16()).plans
    forward, backward = (kernel.ops for kernel in plan.kernels if "depthwise" in kernel.name)
    assert "moments" in forward and {"dgrad", "wgrad", "fma", "sum"} <= set(backward)


@pytest.mark.parametrize(
    ("layer", "sides"),
    [
        (nn.Conv1d(8, 8, 1024, groups=8), [2048]),
        (nn.Conv2d(520, 520, 3, groups=2), [9, 9]),
        (nn.Conv3d(8, 8, 3, groups=2), [9] * 3),
    ],
    ids=["long", "wide", "volume"],
)
def test_what_no_fast_kernel_takes_stays_in_pytorch(layer, sides, monkeypatch):
    plan_for_h100(monkeypatch)
    report = spotweld.explain(layer.bfloat16(), torch.zeros(2, layer.in_channels, *sides).bfloat16())
    assert not report.plans and [item.reason for item in report.unfused] == [SLOWER]
