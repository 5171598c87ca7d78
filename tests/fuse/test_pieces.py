"""Concatenation, slices, padding and pixel shuffles."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import spotweld
from support.comparison import Net, assert_one_plan, assert_same_step, check, check_mixed, randn, twins
from support.modules import assert_matches, image, like, precisions

FORMATS = pytest.mark.parametrize("format", [torch.contiguous_format, torch.channels_last], ids=["nchw", "nhwc"])


def unit(inputs, outputs, size=1):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, padding="same", bias=False), nn.BatchNorm2d(outputs), nn.SiLU()
    )


def behind_conv(function):
    return Net(lambda m, x: function(m.conv(x), x), conv=nn.Conv2d(8, 8, 3, padding=1))


class Stage(nn.Module):
    """As in a cross-stage partial network."""

    def __init__(self, width):
        super().__init__()
        self.first, self.last = unit(2 * width, 2 * width), unit(4 * width, 2 * width)
        self.blocks = nn.ModuleList(unit(width, width, 3) for _ in range(2))

    def forward(self, x):
        pieces = list(self.first(x).chunk(2, 1))
        for block in self.blocks:
            pieces.append(pieces[-1] + block(pieces[-1]))
        return self.last(torch.cat(pieces, 1))


class Dense(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first = nn.Conv2d(2 * width, width, 1, bias=False)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.BatchNorm2d(i * width), nn.SiLU(), nn.Conv2d(i * width, width, 3, 1, 1, bias=False))
            for i in range(1, 5)
        )

    def forward(self, x):
        pieces = [self.first(x)]
        for layer in self.layers:
            pieces.append(layer(torch.cat(pieces, 1)))
        return pieces[-1]


OPS = {
    **{f"cat {axis}": lambda y, x, axis=axis: torch.cat((y, x, y.relu(), y), axis) for axis in (0, 1, 2, -1)},
    **{f"stack {axis}": lambda y, x, axis=axis: torch.stack([y, y.relu(), x], axis) for axis in (0, 1, 2, 3, -1)},
    "cat of one": lambda y, x: torch.cat([y], dim=1).relu_() + y,
    "nested cats": lambda y, x: torch.concat([torch.cat([y, x], 2), torch.cat([x, y * 2], 2)], 1),
    "cat of rows": lambda y, x: torch.cat([y.flatten(1), x.flatten(1)], 1),
    "cat of two formats": lambda y, x: torch.cat([y, x.contiguous()], 1),
    "chunk": lambda y, x: torch.mul(*y.chunk(2, 1)),
    "uneven chunk": lambda y, x: torch.cat([part.tanh() for part in torch.chunk(y, 3, dim=1)][::-1], 1),
    "unused chunk": lambda y, x: y.chunk(2)[1] * 2,
    "split": lambda y, x: torch.cat(torch.split(y, [1, 3, 2], -1)[::-1], 3),
    "split by size": lambda y, x: torch.cat(y.split(3, dim=1), 1) + x,
    "unbind": lambda y, x: torch.add(*y.unbind()),
    "unbind channels": lambda y, x: y.unbind(dim=1)[3] * y.unbind(1)[-1],
    "unbind by axis": lambda y, x: torch.sub(*y[:, :2].unbind(axis=1)),
    "chunk by axis": lambda y, x: torch.sub(*y.chunk(2, axis=2)),
    "focus": lambda y, x: torch.cat([y[..., ::2, ::2], y[..., 1::2, ::2], y[..., ::2, 1::2], y[..., 1::2, 1::2]], 1),
    "overlapping slices": lambda y, x: y[:, 1:] * y[:, :-1] + x[:, -7:99],
    "indices": lambda y, x: y[-1, None, 2:5, ..., 3] * 2,
    "narrow": lambda y, x: y.narrow(-2, -3, 2) + torch.narrow(x, 2, 0, 2),
    "slice of a cat": lambda y, x: torch.cat([y, x], 1)[:, 4:12] * 2,
    **{mode: lambda y, x, mode=mode: F.pad(y, (3, 0, 1, 2), mode) for mode in ("reflect", "replicate", "circular")},
    "pad channels": lambda y, x: F.pad(y[:, :, ::2], (0, 0, 0, 1, 4, 4)),
    "pixel_shuffle": lambda y, x: F.pixel_shuffle(y, 2),
    "pixel_unshuffle": lambda y, x: F.pixel_unshuffle(y, 2),
}


@FORMATS
@pytest.mark.parametrize("name", OPS)
def test_an_op(name, format):
    x = randn(2, 8, 4, 6, grad=False).contiguous(memory_format=format)
    check(behind_conv(OPS[name]).to(memory_format=format), x.requires_grad_())


@FORMATS
@pytest.mark.parametrize("name", OPS)
def test_types_and_strides_under_autocast(name, format, device, monkeypatch):
    monkeypatch.setattr("spotweld._fuse.lowering.speed.first_slow_op", lambda *_: None)
    model = behind_conv(OPS[name]).to(device, memory_format=format)
    x = torch.randn(2, 8, 4, 6, device=device).bfloat16().contiguous(memory_format=format)
    with torch.autocast(device, torch.bfloat16):
        want, got = model(x), spotweld.fuse(model)(x)
        assert not spotweld.explain(model, x).unfused
    torch.testing.assert_close(got, want, rtol=0.03, atol=0.03)
    assert all(n == 1 or a == b for n, a, b in zip(got.shape, got.stride(), want.stride(), strict=True))


@precisions
@pytest.mark.parametrize("width", [3, 32])
@pytest.mark.parametrize("block", [Stage, Dense])
def test_a_block(block, width, precision, monkeypatch):
    monkeypatch.setattr("spotweld._fuse.lowering.speed.first_slow_op", lambda *_: None)
    inputs = [image(4, 2 * width, 9, 11)]
    assert_matches(spotweld.fuse(block(width)), like(block(width)), inputs, precision, hidden_relus=True)


@pytest.mark.parametrize("block", [Stage, Dense])
def test_a_block_copies_no_activation(block):
    model = spotweld.fuse(block(8).to(memory_format=torch.channels_last))
    (plan,) = spotweld.explain(model, image(4, 16, 20, 20).requires_grad_()).plans
    assert not [kernel for kernel in plan.kernels if kernel.ops == ["copy"] and kernel.bytes > 10_000]


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_a_convolutions_padding_mode(mode):
    check(nn.Sequential(unit(3, 4), nn.Conv2d(4, 4, 5, padding=(2, 1), padding_mode=mode)), randn(2, 3, 3, 7))


@pytest.mark.parametrize(
    ("function", "unfused"),
    [
        (lambda y, x: y[:, :4], ["__getitem__"]),
        (lambda y, x: y.chunk(2, 1), ["chunk"] * 3),
        (lambda y, x: y[:, :4].flatten(2), ["__getitem__", "flatten"]),
        (lambda y, x: (y[:, :4].mul_(2), y + x)[1], ["__getitem__", "mul_", "add"]),
        (lambda y, x: y[:, [0, 2]] * 2, ["__getitem__", "mul"]),
        (lambda y, x: torch.cat([y, y[:, :0]], 1), ["__getitem__", "cat"]),
        (lambda y, x: F.pad(y, (-1, 1, 0, 0), "reflect"), ["pad"]),
    ],
)
def test_what_a_plan_cannot_show_stays_in_pytorch(function, unfused):
    assert check_mixed(behind_conv(function), randn(2, 8, 4, 6)) == (["conv2d"], unfused)


@pytest.mark.parametrize(
    "function",
    [
        lambda y, x: torch.cat([y, x[:, :, 1:]], 1),
        lambda y, x: torch.stack([y, x], 5),
        lambda y, x: y.split([3, 3], 1)[0] + 1,
        lambda y, x: y[:, 8] + 1,
        lambda y, x: y[:, ::-1] + 1,
        lambda y, x: F.pad(y, (0, 0, 4, 0), "reflect"),
        lambda y, x: F.pad(y, (7, 0, 0, 0), "circular"),
        lambda y, x: F.pixel_shuffle(y, 3),
        lambda y, x: F.pixel_unshuffle(y, 4),
    ],
)
def test_a_mistake_gets_pytorchs_error(function):
    fused, plain = twins(behind_conv(function))
    with pytest.raises((IndexError, RuntimeError, ValueError)) as want:
        plain(randn(2, 8, 4, 6))
    with pytest.raises(want.type) as got:
        fused(randn(2, 8, 4, 6))
    assert str(got.value) == str(want.value)


def test_a_returned_concatenation_may_be_overwritten():
    def forward(m, x):
        a = m.a(x)
        return torch.cat([a, m.b(a)], 1)

    fused, plain = twins(Net(forward, a=unit(3, 4), b=unit(4, 4, 3)))
    assert_same_step(
        *(Net(lambda m, x: m.inner(x).mul_(3), inner=model) for model in (fused, plain)), randn(2, 3, 5, 5)
    )


def test_a_piece_behind_an_unused_output_has_no_gradient_but_zero():
    def forward(m, x):
        a, b = m.first(x).chunk(2, 1)
        return m.a(a), m.b(b * torch.inf)

    fused, plain = twins(Net(forward, first=nn.Conv2d(3, 8, 1), a=unit(4, 4), b=nn.Conv2d(4, 4, 1)))
    for used in (fused, plain):
        used(torch.ones(2, 3, 4, 4).double().cumsum(3))[0].square().sum().backward()
    torch.testing.assert_close(*([p.grad for p in model.parameters()] for model in (fused, plain)))


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("axis", [0, 1, 2, 3])
@pytest.mark.parametrize(
    "reader",
    [
        lambda m, z: z,
        lambda m, z: m.wide(z),
        lambda m, z: m.narrow(z),
        lambda m, z: F.max_pool2d(z, 3, 1, 1),
        lambda m, z: F.interpolate(z[:, :, 1:], (4, 4), mode="bilinear"),
    ],
    ids=["program", "3x3", "1x1", "pooling", "resampling"],
)
def test_a_missing_gradient_that_lies_beside_a_given_one(reader, axis, order):
    def forward(m, x):
        infinite = reader(m, (x * 0).log())
        a, b = m.first(torch.cat([x, x], axis)).chunk(2, axis)[::order]
        return m.last(a + infinite), m.narrow(m.wide(b))

    width = 8 if axis == 1 else 4
    layers = {name: nn.Conv2d(4, 4, size, padding="same") for name, size in (("wide", 3), ("narrow", 1), ("last", 1))}
    fused, plain = twins(Net(forward, first=nn.Conv2d(width, width, 1), **layers))
    x = randn(2, 4, 4, 4)
    assert_one_plan(fused, x)
    assert_same_step(*(Net(lambda m, x: m.inner(x)[1], inner=model) for model in (fused, plain)), x)


def test_a_forward_that_is_not_plain():
    seen = []

    def forward(m, x):
        seen.append(x.dtype)
        return m.dense(torch.cat([part.tanh() for part in m.stage(x).split(2, 1)], 1))

    check(Net(forward, stage=Stage(2), dense=Dense(2)), randn(2, 4, 5, 5))
    assert seen


def test_under_the_compiler(plans):
    fused, plain = twins(nn.Sequential(Stage(2), nn.ReflectionPad2d(1), nn.PixelShuffle(1), Dense(2)))
    fused.compile(backend="aot_eager", fullgraph=True)
    assert_same_step(fused, plain, randn(2, 4, 5, 5))
    assert len(plans) == 1
