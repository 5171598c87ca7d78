"""Convolutions, pooling, padding and resizing of audio and of volumes."""

import copy
import json
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import spotweld
from support.comparison import Net, check, check_mixed, randn
from support.h100 import plan_for_h100
from support.modules import assert_matches, disturb, like, precisions

any_axes = pytest.mark.parametrize("axes", [1, 3])


def layer(name, axes, *args, **options):
    return getattr(nn, f"{name}{axes}d")(*args, **options)


def laid_out(rng, x):
    return x if rng.random() < 0.5 else x.detach().movedim(1, -1).contiguous().movedim(-1, 1).requires_grad_()


@any_axes
@pytest.mark.parametrize("seed", range(12))
def test_any_convolution(axes, seed):
    rng = random.Random(seed)
    size, stride, dilation, padding = ([rng.randint(1, limit) for _ in range(axes)] for limit in (3, 3, 2, 2))
    options = {"stride": stride, "padding": [n - 1 for n in padding], "dilation": dilation, "bias": rng.random() < 0.5}
    if seed % 2:
        options["output_padding"] = [rng.randrange(max(pair)) for pair in zip(stride, dilation, strict=True)]
    else:
        options["padding_mode"] = rng.choice(["zeros", "zeros", "reflect", "replicate", "circular"])
    model = layer("ConvTranspose" if seed % 2 else "Conv", axes, 3, rng.choice([1, 5]), size, **options).double()
    model.weight = nn.Parameter(laid_out(rng, model.weight))
    check(model, laid_out(rng, randn(rng.choice([1, 2]), 3, *[5, 6, 7][:axes])))


@any_axes
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_same_padding(axes):
    check(layer("Conv", axes, 3, 4, [4, 3, 2][:axes], padding="same"), randn(2, 3, *[5] * axes))


@any_axes
@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("MaxPool", (2,)),
        ("MaxPool", (3, 2, 1, 2, False, True)),
        ("AvgPool", (3, 2, 1, True, False)),
        ("AvgPool", (2,)),
        ("AdaptiveAvgPool", (1,)),
        ("AdaptiveAvgPool", (2,)),
        ("AdaptiveAvgPool", (5,)),
    ],
)
def test_pooling(axes, name, args):
    x = randn(2, 3, *[6, 8, 4][:axes])
    model = nn.Sequential(nn.Tanh(), layer(name, axes, *args))
    check(model, x)
    check_mixed(model, x.detach().movedim(1, -1).contiguous().movedim(-1, 1).requires_grad_())


@any_axes
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "linear", "corners", "area"])
@pytest.mark.parametrize("resize", [{"scale_factor": 2}, {"scale_factor": 1.5}, {"size": 5}], ids=str)
def test_resizing(axes, mode, resize):
    linear = {"mode": "linear" if axes == 1 else "trilinear", "align_corners": mode == "corners"}
    model = nn.Sequential(
        nn.Tanh(), nn.Upsample(**resize, **(linear if mode in ("linear", "corners") else {"mode": mode}))
    )
    x = randn(2, 3, *[6, 2, 4][:axes])
    check(model, x)
    check_mixed(model, x.detach().movedim(1, -1).contiguous().movedim(-1, 1).requires_grad_())


@precisions
@any_axes
@pytest.mark.parametrize("is_last", [False, True])
def test_a_block_in_each_precision(precision, axes, is_last, any_speed):
    layers = [layer("Conv", axes, 16, 24, 3, padding=1), nn.SiLU(), layer("ConvTranspose", axes, 24, 16, 2, 2)]
    plain = disturb(nn.Sequential(*layers, nn.Upsample(scale_factor=2), layer("AvgPool", axes, 2)))
    x = torch.randn(2, *[5] * axes, 16).movedim(-1, 1)
    assert_matches(
        spotweld.fuse(copy.deepcopy(plain)),
        like(plain),
        [x if is_last else x.contiguous()],
        precision,
        autocast=precision.dtype != torch.float64,
    )


@pytest.mark.parametrize("axes", [1, 2, 3])
def test_causal_padding_is_never_stored(axes, monkeypatch):
    def forward(m, x):
        return m.second(F.pad(m.first(x).relu(), [1, 1] * (axes - 1) + [2, 0]))

    model = Net(forward, first=layer("Conv", axes, 64, 64, 3), second=layer("Conv", axes, 64, 64, 3))
    check(copy.deepcopy(model), randn(2, 64, *[4] * axes))
    plan_for_h100(monkeypatch)
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        (plan,) = spotweld.explain(model, torch.randn(8, 64, *[2 ** (12 // axes)] * axes)).plans
    assert [kernel.ops[0] for kernel in plan.kernels[-2:]] == ["conv", "conv"], plan


def test_frames_of_one_clip_are_concatenated_as_they_lie():
    def forward(m, x):
        y = m.planes(x[0].transpose(0, 1))
        y = y.view(1, *y.shape).transpose(1, 2).relu()
        return m.volume(torch.cat([y[:, :, -2:], y], 2))

    model = Net(forward, planes=nn.Conv2d(8, 8, 1), volume=nn.Conv3d(8, 8, 3)).double()
    x = randn(1, 8, 4, 16, 16)
    check(copy.deepcopy(model), x)
    with torch.no_grad():
        (plan,) = spotweld.explain(model, x).plans
    # The input, two frames and the result are copied, but not the concatenation.
    assert sum(kernel.bytes for kernel in plan.kernels if kernel.ops == ("copy",)) < 5.5 * x.nbytes


def test_a_cache_of_frames_ends_no_plan_and_is_rounded_once():
    def forward(m, x):
        cache, frames = "empty", []
        for chunk in x.split(3, 2):
            y = m.first(chunk).float().sin()
            before = torch.zeros_like(y[:, :, :2]) if cache == "empty" else cache
            frames.append(m.second(torch.cat([before, y], 2)))
            cache = y[:, :, -2:].clone()
        return torch.cat(frames, 2)

    def run(model):
        with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
            (plan,) = spotweld.explain(model, x).plans
            return model(x), sum(kernel.bytes for kernel in plan.kernels)

    model, x = Net(forward, first=nn.Conv3d(8, 8, 1), second=nn.Conv3d(8, 8, 3)), torch.randn(1, 8, 9, 16, 16)
    (got, moved), (want, unnarrowed) = (
        run(spotweld.fuse(copy.deepcopy(model), rewrites=rewrites)) for rewrites in ({}, {"narrow_concats": False})
    )
    assert torch.equal(got, want) and moved < 0.7 * unnarrowed


@pytest.mark.parametrize(
    "forward",
    [
        lambda x: torch.conv2d(x[:, :, 0, 0], x[:, :, 1, 1]),
        lambda x: torch.conv3d(x, x, stride=(1, 1)),
        lambda x: F.avg_pool3d(x, 5, padding=1),
        lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
    ],
)
def test_bad_options_get_pytorchs_error(forward):
    model, x = Net(lambda _, x: forward(x.tanh()).relu()), randn(2, 3, 4, 4, 4)
    with pytest.raises((RuntimeError, NotImplementedError)) as want:
        model(x)
    with pytest.raises(want.type) as got:
        spotweld.fuse(model)(x)
    assert str(got.value) == str(want.value)


@pytest.mark.xdist_group("large")
def test_a_volume_of_more_than_two_billion_elements(device, any_speed):
    """On a GPU, that is. All slices but the last are equal, so four give every element."""
    depth, side = (130, 512) if device == "cuda" else (6, 4)
    conv = nn.Conv3d(64, 64, 3, padding=1, bias=False).requires_grad_(False).to(device, torch.float16)
    conv.weight.random_(-1, 2)
    usual, last = torch.randint(-1, 2, (2, side, side, 64), device=device).half()
    x, few = (torch.stack([usual] * (n - 1) + [last])[None].movedim(-1, 1) for n in (depth, 4))
    want = F.conv3d(few.float(), conv.weight.float(), padding=1).round().relu().half()[0].unbind(1)
    got = spotweld.fuse(nn.Sequential(conv, nn.ReLU()), strict=True)(x)[0].unbind(1)
    expected = [want[0], *[want[1]] * (depth - 3), *want[2:]]
    assert [i for i, pair in enumerate(zip(got, expected, strict=True)) if not torch.equal(*pair)] == []


@any_axes
def test_a_saved_graph_needs_version_2(axes, tmp_path):
    g = spotweld.Graph()
    x, w = g.input("x", (2, 3, *[5] * axes), "float64"), g.input("w", (4, 3, *[2] * axes), "float64")
    g.output("y", g.max_pool(g.conv(x, w, padding=[1, 0] * axes), 2))
    g.save(tmp_path / "graph.json")
    assert json.loads((tmp_path / "graph.json").read_text())["version"] == 2
    x, w = randn(*x.shape, grad=False), randn(*w.shape, grad=False)
    want = layer("MaxPool", axes, 2)(getattr(F, f"conv{axes}d")(F.pad(x, [1, 0] * axes), w))
    torch.testing.assert_close(spotweld.Graph.load(tmp_path / "graph.json").compile("cpu")(x=x, w=w)["y"], want)
