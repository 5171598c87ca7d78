"""`interpolate` and adaptive pooling, against PyTorch."""

import itertools
import random

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves

import spotweld
from spotweld import _torch
from spotweld._fuse.lowering import speed
from support.comparison import Net, assert_one_plan, assert_same_step, check, check_mixed, randn, step, twins
from support.modules import image

MODES = [
    {"mode": "nearest"},
    {"mode": "nearest-exact"},
    {"mode": "bilinear"},
    {"mode": "bilinear", "align_corners": True},
    {"mode": "area"},
]
modes = pytest.mark.parametrize("mode", MODES, ids=lambda mode: "-".join(map(str, mode.values())))


@pytest.fixture(autouse=True)
def fuse_at_any_size(monkeypatch):
    monkeypatch.setattr(speed, "first_slow_op", lambda *_: None)


def assert_close_in_bf16(got, want):
    for ours, theirs in zip(tree_leaves(got), tree_leaves(want), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=2**-6 * theirs.abs().max().item())


def resizing(**options):
    """With a second op, to be worth a plan."""
    return Net(lambda _, x: -functional.interpolate(x, **options))


def kernels(model, *inputs):
    (plan,) = spotweld.explain(model, *inputs).plans
    return [op for kernel in plan.kernels for op in kernel.ops]


@modes
@pytest.mark.parametrize(
    "target",
    [
        {"scale_factor": 2},
        {"scale_factor": (1.7, 0.6)},
        {"scale_factor": (1.7, 0.6), "recompute_scale_factor": True},
        {"size": 1},
        {"size": (7, 13)},
        {"size": (7, 9)},
        {"size": (130, 99)},
    ],
    ids=str,
)
def test_upsample_between_layers(mode, target):
    layers = nn.Conv2d(3, 4, 1), nn.Upsample(**mode, **target), nn.BatchNorm2d(4), nn.Conv2d(4, 2, 1)
    check(nn.Sequential(*layers), randn(3, 3, 7, 9))


@pytest.mark.parametrize("size", [4, (3, None), (11, 20), (1, 7), (2, 3)], ids=str)
def test_adaptive_pooling(size):
    check(nn.Sequential(nn.ReLU(), nn.AdaptiveAvgPool2d(size)), randn(2, 3, 47, 50))


@modes
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_many_sizes_take_pytorchs_pixels(device, mode, dtype):
    """The sizes share factors, so that positions fall on the borders between pixels, where rounding decides."""
    draw, fused = random.Random(0), 0
    for _ in range(40):
        common = draw.choice([1, 2, 3, 7])
        old, new = ([common * draw.randint(1, most) for _ in range(2)] for most in (9, 47))
        factors = [draw.choice([0.3, 0.7, 1.01, 1.1, 1.5, 2.01, 2.5, 3, 7]) for _ in range(2)]
        is_sized = draw.random() < 0.7 or min(old) < 4
        plain = resizing(**mode, **({"size": new} if is_sized else {"scale_factor": factors}))
        x = torch.randn(1, 4, *old, dtype=dtype, device=device)
        x = x.contiguous(memory_format=draw.choice([torch.channels_last, torch.contiguous_format]))
        want, model = plain(x), spotweld.fuse(plain)
        reasons = [item.reason for item in spotweld.explain(model, x).unfused if item.op == "interpolate"]
        got = model(x)
        assert all("kernels differ" in reason for reason in reasons)
        fused += not reasons
        tolerance = 0 if "nearest" in mode["mode"] else 8 * max(old) * torch.finfo(dtype).eps
        torch.testing.assert_close(got, want, rtol=0, atol=tolerance, msg=f"{old} {new} {factors}: {{}}".format)
    assert fused >= 30


@modes
@pytest.mark.parametrize("shape", [(2, 5, 3, 4), (1, 1, 3, 4), (2, 5, 1, 1), (2, 5, 1, 4), (1, 5, 3, 1)], ids=str)
def test_layouts(mode, shape):
    fused, plain = twins(Net(lambda _, x: functional.interpolate(-x, (5, 7), **mode)))
    last = randn(*shape).contiguous(memory_format=torch.channels_last)
    for x in (randn(*shape), last, randn(*shape[::-1]).permute(3, 2, 1, 0), randn(*shape, 2)[..., 1]):
        assert_one_plan(fused, x)
        assert_same_step(fused, plain, x)


@modes
@pytest.mark.parametrize("size", [(10, 12), (9, 11), (3, 4)], ids=str)
def test_nan_and_infinity_reach_the_pixels_that_they_reach_in_pytorch(device, mode, size):
    x, dy = (torch.randn(1, 8, *sides, device=device) for sides in ((5, 6), size))
    for t in (x, dy):
        t[0, 0, 0, 0], t[0, 1, 2, 2], t[0, 2, -1, -1], t[0, 3, 1, 2] = torch.inf, -torch.inf, torch.inf, torch.nan
    x.requires_grad_()
    got, want = spotweld.fuse(resizing(size=size, **mode))(x), resizing(size=size, **mode)(x)
    assert "Fused" in type(got.grad_fn).__name__
    torch.testing.assert_close(got, want, equal_nan=True)
    # At the last pixel PyTorch adds an infinity times 0, where Spotweld has only the infinity.
    ours, theirs = (torch.autograd.grad(y, x, dy)[0].nan_to_num(9, 9, 9) for y in (got, want))
    torch.testing.assert_close(ours, theirs)


@modes
@pytest.mark.parametrize("sides", [(2**20, 3001), (1001, 2**20), (2**20 - 77, 2**20), (2**20, 2**20 - 3)], ids=str)
def test_the_gradient_is_the_transpose_on_the_longest_sides(device, mode, sides):
    if mode["mode"] == "area":
        sides = [side >> 5 for side in sides]
    g = spotweld.Graph()
    x, dy = (torch.rand(1, 1, 1, side, device=device) for side in sides)
    source = g.input("x", x.shape, "float32")
    y = g.interpolate(source, dy.shape[2:], **mode)
    g.output("y", y), g.output("dx", g.gradient(y, source, g.input("dy", dy.shape, "float32")))
    got = g.compile(device)(x=x, dy=dy)
    # A single tap that the gradient misses, or takes twice, is about a quarter.
    assert abs((got["y"].double() * dy).sum() - (got["dx"].double() * x).sum()) < 0.02


def test_whole_factors_need_no_kernel_of_their_own():
    x = randn(2, 3, 4, 5)
    for mode, factor in itertools.product(("nearest", "nearest-exact"), (2, (3, 1), 7)):
        assert "resample" not in kernels(resizing(scale_factor=factor, mode=mode), x)
    assert "resample" in kernels(resizing(scale_factor=2.5), x)
    # In fp32, 41 times 2/82 is less than 1.
    y = spotweld.fuse(resizing(size=(82, 1)))(torch.arange(2.0).view(1, 1, 2, 1))
    assert torch.equal(y, resizing(size=(82, 1))(torch.arange(2.0).view(1, 1, 2, 1))) and y.sum() == -40


def test_the_size_of_another_tensor():
    def forward(m, x, skip):
        return m.conv(functional.interpolate(x, skip.shape[-2:], mode="bilinear") + skip)

    fused, plain = twins(Net(forward, conv=nn.Conv2d(3, 4, 3)))
    for sides in ((7, 9), (8, 5), (7, 9)):
        inputs = randn(2, 3, 4, 5), randn(2, 3, *sides)
        assert_one_plan(fused, *inputs)
        assert_same_step(fused, plain, *inputs)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"size": 9, "mode": "bicubic"}, "its mode is bicubic"),
        ({"size": 3, "mode": "bilinear", "antialias": True}, "it has antialiasing"),
        ({"scale_factor": 2.1}, "kernels differ"),
        ({"scale_factor": (1.1, 3), "mode": "bilinear"}, "kernels differ"),
        ({"size": (82, 90)}, "kernels differ"),
    ],
    ids=str,
)
def test_what_stays_in_pytorch(options, reason):
    model, x = nn.Sequential(nn.Conv2d(3, 3, 1), resizing(**options), nn.Conv2d(3, 3, 1)), randn(2, 3, 4, 5)
    assert check_mixed(model, x)[1] == ["interpolate"]
    assert reason in spotweld.explain(model, x).unfused[0].reason


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"size": 4, "scale_factor": 2},
        {"size": (4,)},
        {"size": (4, 0)},
        {"size": (4.0, 4.0)},
        {"size": 4, "recompute_scale_factor": True},
        {"size": 4, "align_corners": False},
        {"size": 4, "mode": "linear"},
        {"scale_factor": (2, 2, 2)},
        {"scale_factor": 0.1},
        {"scale_factor": -1.0},
        {"scale_factor": float("nan")},
    ],
    ids=str,
)
def test_pytorchs_errors(options):
    with pytest.raises(Exception) as theirs:
        resizing(**options)(randn(2, 3, 4, 5))
    with pytest.raises(theirs.type):
        spotweld.fuse(resizing(**options))(randn(2, 3, 4, 5))


@modes
def test_autocast_gives_pytorchs_type(device, mode):
    def forward(m, x):
        return functional.interpolate(m.conv(x), (9, 11), **mode)

    plain = Net(forward, conv=nn.Conv2d(8, 8, 1)).to(device)
    x = torch.randn(2, 8, 4, 5, device=device).contiguous(memory_format=torch.channels_last).requires_grad_()
    with torch.autocast(device, torch.bfloat16):
        want = step(plain, x)
        assert_one_plan(spotweld.fuse(plain), x)
        got = step(plain, x)
    assert got["outputs"][0].stride() == want["outputs"][0].stride()
    assert_close_in_bf16(got, want)


@pytest.mark.parametrize(("mode", "size"), [("bilinear", (8, 10)), ("nearest", (8, 10)), ("nearest", (7, 9))], ids=str)
def test_a_decoder_stores_no_fp32_where_autocast_widens(monkeypatch, mode, size):
    def decoder(widen):
        def forward(m, x, skip):
            return m.last(torch.cat([functional.interpolate(widen(m.first(x)), size, mode=mode), skip], 1))

        torch.manual_seed(0)
        return Net(forward, first=nn.Conv2d(8, 8, 1), last=nn.Conv2d(16, 8, 3)).to(memory_format=torch.channels_last)

    def run(model, widens, **rewrites):
        monkeypatch.setattr(_torch, "autocasts", lambda *_: widens)
        (plan,) = spotweld.explain(spotweld.fuse(model, rewrites=rewrites), *inputs).plans
        return step(model, *inputs), sum(kernel.bytes for kernel in plan.kernels)

    inputs = [image(4, 8, *sides).bfloat16().requires_grad_() for sides in ((4, 5), size)]
    with torch.autocast("cpu", torch.bfloat16):
        want = step(decoder(torch.Tensor.float), *inputs)
        (got, moved), (_, in_16_bits) = run(decoder(lambda y: y), True), run(decoder(lambda y: y), False)
        _, unnarrowed = run(decoder(lambda y: y), True, narrow_concats=False)
    assert_close_in_bf16(got, want)
    assert moved == in_16_bits and (moved < unnarrowed or mode == "nearest")


def test_under_torch_compile(plans):
    def forward(m, x):
        y = functional.interpolate(m.up(m.first(x)), x.shape[2:], mode="bilinear")
        return m.last(functional.adaptive_avg_pool2d(y, 3))

    torch.compiler.reset()
    up = nn.Upsample(scale_factor=1.5)
    fused, plain = twins(Net(forward, first=nn.Conv2d(3, 4, 1), up=up, last=nn.Conv2d(4, 2, 1)))
    fused.compile(backend="aot_eager", fullgraph=True)
    assert_same_step(fused, plain, randn(2, 3, 5, 7))
    assert len(plans) == 1


def test_the_dispatcher_tells_where_autocast_widens():
    assert _torch.autocasts("aten::upsample_bilinear2d", "cuda") and not _torch.autocasts("aten::relu", "cuda")


def test_upsampling_in_fp32_within_an_fp64_model():
    """Backward sums in fp32 as PyTorch does, although the kernel goes on in fp64."""

    class Upsample(nn.Upsample):
        def forward(self, x):
            return super().forward(x.float()).type_as(x)

    check(nn.Sequential(nn.Conv2d(4, 8, 3), Upsample(scale_factor=2), nn.Conv2d(8, 4, 3)), randn(2, 4, 6, 6))
