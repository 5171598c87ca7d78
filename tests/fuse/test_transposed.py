"""Transposed convolutions."""

import copy
import random

import pytest
import torch
from torch import nn

import spotweld
from support.comparison import Net, check, randn
from support.h100 import plan_for_h100
from support.modules import assert_matches, disturb, image, like, precisions


@pytest.mark.parametrize("seed", range(24))
def test_any_options(seed):
    rng = random.Random(seed)
    size, stride, dilation = ([rng.randint(1, limit) for _ in "hw"] for limit in (4, 3, 3))
    padding, extra = (
        [rng.randint(0, 2) for _ in "hw"],
        [rng.randrange(max(pair)) for pair in zip(stride, dilation, strict=True)],
    )
    layer = nn.ConvTranspose2d(3, rng.choice([1, 5]), size, stride, padding, extra, 1, rng.random() < 0.5, dilation)
    formats = [rng.choice([torch.channels_last, torch.contiguous_format]) for _ in "wx"]
    check(layer.to(memory_format=formats[0]), randn(2, 3, 5, 6).contiguous(memory_format=formats[1]))


def test_output_size():
    model = Net(lambda m, x, y: m.up(x, output_size=y.shape).relu() + y, up=nn.ConvTranspose2d(3, 4, 3, 2, 1))
    for sides in ((7, 10), (8, 9)):
        check(copy.deepcopy(model), randn(2, 3, 4, 5), randn(2, 4, *sides))


@precisions
@pytest.mark.parametrize("window", [(2, 2), (4, 2, 1), (3, 2, 1, 1), (3, 1, 1)], ids=str)
@pytest.mark.parametrize("training", [True, False])
def test_before_a_norm(precision, window, training, any_speed):
    layers = nn.ConvTranspose2d(32, 16, *window, bias=not training), nn.BatchNorm2d(16), nn.SiLU()
    plain = disturb(nn.Sequential(*layers)).train(training)
    assert_matches(
        spotweld.fuse(copy.deepcopy(plain)),
        like(plain),
        [image(4, 32, 9, 8)],
        precision,
        autocast=precision.dtype != torch.float64,
    )


@pytest.mark.parametrize("training", [True, False])
def test_all_that_follows_is_in_the_epilogue(training, monkeypatch):
    plan_for_h100(monkeypatch)
    model = nn.Sequential(nn.ConvTranspose2d(128, 64, 4, 2, 1), nn.BatchNorm2d(64), nn.ReLU()).train(training)
    with torch.autocast("cpu", torch.bfloat16), torch.set_grad_enabled(training):
        (plan,) = spotweld.explain(model.to(memory_format=torch.channels_last), image(32, 128, 16, 16).bfloat16()).plans
    (kernel,) = [kernel for kernel in plan.kernels if "dgrad" in kernel.ops]
    assert "portable" not in kernel.name and "add" in kernel.ops, kernel
    assert "moments" in kernel.ops if training else "relu" in kernel.ops and "fma" not in kernel.ops, kernel


def test_a_grouped_one_of_few_channels_stays_in_pytorch():
    (item,) = spotweld.explain(nn.ConvTranspose2d(4, 4, 2, groups=2), torch.randn(2, 4, 3, 3)).unfused
    assert item.reason == "it is grouped, and its channels are not a multiple of 8"


@pytest.mark.parametrize("options", [{"output_padding": 1}, {"padding": 3}, {"padding": -1}, {"bias": randn(3)}])
def test_bad_options_get_pytorchs_error(options):
    def forward(_, x, w, bias=None):
        return torch.conv_transpose2d(x, w, bias, **{key: options[key] for key in options if key != "bias"})

    inputs = randn(2, 3, 4, 4), randn(3, 5, 2, 2), options.get("bias")
    with pytest.raises(RuntimeError) as want:
        forward(None, *inputs)
    with pytest.raises(RuntimeError) as got:
        spotweld.fuse(Net(forward))(*inputs)
    assert str(got.value) == str(want.value)


def test_a_frozen_norms_scale_moves_into_the_weights():
    model, x = nn.Sequential(nn.ConvTranspose2d(3, 5, 3, 2), nn.BatchNorm2d(5), nn.ReLU()).eval(), randn(2, 3, 4, 5)
    (plan,) = spotweld.explain(model.double(), x).plans
    assert "fma" not in next(kernel.ops for kernel in plan.kernels if "dgrad" in kernel.ops)
    check(model, x)
