"""What a quantized model computes, against the recipe written out in PyTorch, and what its plan for an H100 moves."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models.resnet import Bottleneck

import spotweld
from spotweld._fuse.calibration import calibration_of
from support.case import lacks_fp8
from support.comparison import Net
from support.h100 import plan_for_h100
from support.machine_code import check_machine_code
from support.modules import disturb, image

TYPES = {"int8": torch.int8, "float8_e4m3": torch.float8_e4m3fn}
pytestmark = pytest.mark.parametrize("dtype", TYPES)


class Recipe:
    """In real units."""

    def __init__(self, dtype):
        self.dtype, self.top = TYPES[dtype], 127 if dtype == "int8" else 448

    def grid(self, x, step):
        if self.dtype == torch.int8:
            return (x / step).round().clamp(-128, 127) * step
        x = (x / step).clamp(-448, 448)
        spacing = 2 ** (x.abs().log2().floor().clamp_min(-6) - 3)
        return (x / spacing).round() * spacing * step

    def step(self, *layers):
        return max(calibration_of(layer).limit for layer in layers) / self.top

    def input(self, x, *layers):
        """Of all these layers."""
        return self.grid(x, self.step(*layers))

    def layer(self, layer, x):
        w, axis = layer.weight, int(getattr(layer, "transposed", False))
        peaks = w.abs().amax([other for other in range(w.dim()) if other != axis], keepdim=True)
        with spotweld.disabled():
            return torch.func.functional_call(layer, {"weight": self.grid(w, peaks / self.top)}, x)

    def whole(self, layer, x):
        return self.layer(layer, self.input(x, layer))


def conv(inputs=16, outputs=16, size=3, stride=1, **options):
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, **options)


def residual():
    def written_out(r, m, x):
        h = r.input(m.norm(r.whole(m.a, x)).relu(), m.b)
        return (r.whole(m.c, r.layer(m.b, h).relu()) + h).relu()

    def forward(m, x):
        h = m.norm(m.a(x)).relu()
        return (m.c(m.b(h).relu()) + h).relu()

    return Net(forward, a=conv(16, 80), norm=nn.BatchNorm2d(80), b=conv(80, 32), c=conv(32, 80, 1)), written_out


def pooled():
    def written_out(r, m, x):
        return r.whole(m[3], m[2](r.whole(m[0], x).relu()))

    return nn.Sequential(conv(), nn.ReLU(), nn.MaxPool2d(3, 2, 1), conv(stride=2)), written_out


def pieces():
    """The halves, and all that is put beside them, share one scale."""

    def written_out(r, m, x):
        first, second = r.input(F.silu(r.whole(m.a, x)), m.b, m.c).chunk(2, 1)
        return r.layer(m.c, torch.cat([first, second, r.input(second + r.layer(m.b, second), m.b, m.c)], 1))

    def forward(m, x):
        first, second = F.silu(m.a(x)).chunk(2, 1)
        return m.c(torch.cat([first, second, second + m.b(second)], 1))

    return Net(forward, a=conv(16, 32), b=conv(), c=conv(48, 16, 1)), written_out


def joined():
    """Two layers that are added share their accumulator, and so the scale of each channel's products."""

    def written_out(r, m, x):
        h = r.whole(m.a, x).relu()
        peaks = torch.maximum(*(r.step(c) * c.weight.abs().amax((1, 2, 3), keepdim=True) for c in (m.b, m.c)))
        b, c = (r.grid(layer.weight, peaks / r.step(layer) / r.top) for layer in (m.b, m.c))
        return F.conv2d(r.input(h, m.b), b, m.b.bias, 2, 1) + F.conv2d(r.input(x, m.c), c, m.c.bias, 2)

    model = Net(lambda m, x: m.b(m.a(x).relu()) + m.c(x), a=conv(16, 32), b=conv(32, 64, 3, 2), c=conv(16, 64, 1, 2))
    return model, written_out


def chain(*layers):
    def written_out(r, m, x):
        for layer in m:
            x = r.whole(layer, x) if calibration_of(layer) else layer(x)
        return x

    return nn.Sequential(*layers), written_out


NETS = {
    "residual": residual,
    "pooled": pooled,
    "pieces": pieces,
    "joined": joined,
    "transposed": lambda: chain(conv(), nn.ReLU(), nn.ConvTranspose2d(16, 32, 4, 2, 1), nn.BatchNorm2d(32)),
    "reflected": lambda: chain(conv(), nn.GELU(), conv(padding_mode="reflect")),
    "rows": lambda: chain(nn.Flatten(2), nn.Conv1d(16, 32, 5, 2), nn.ReLU(), nn.Conv1d(32, 16, 3, dilation=2)),
    "volumes": lambda: chain(Net(lambda _, x: x.unflatten(2, (3, 4))), nn.Conv3d(16, 16, 3, padding=1), nn.ReLU()),
    "tokens": lambda: chain(nn.Linear(16, 48), nn.ReLU(), nn.Linear(48, 32)),
}


def distance(a, b):
    return ((a.double().cpu() - b).norm() / b.norm()).item()


def prepared(name, dtype, narrow):
    model, written_out = NETS[name]()
    model, x = disturb(model).eval().double(), image(3, 16, 12, 16).to(narrow).double()
    plain = model(x)
    spotweld.quantize(model, [x], dtype)
    with spotweld.disabled():
        return model, x, written_out(Recipe(dtype), model, x), plain


@pytest.mark.parametrize("name", NETS)
def test_the_recipe_exactly(name, dtype):
    model, x, wanted, plain = prepared(name, dtype, torch.float64)
    assert {layer.dtype for layer in spotweld.explain(model, x).layers} == {str(TYPES[dtype])[6:]}
    torch.testing.assert_close(model(x), wanted, rtol=1e-9, atol=1e-9)
    assert 0.001 < distance(wanted, plain) < 0.1


@pytest.mark.usefixtures("any_speed")
@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", NETS)
def test_the_recipe_under_autocast(name, dtype, narrow, device):
    """A few values round the other way. Without the 8 bits, or with others, the ratio would be 1 or more."""
    model, x, wanted, plain = prepared(name, dtype, narrow)
    with torch.autocast(device, narrow):
        y = model.to(device, torch.float32)(x.to(device, narrow))
    if dtype != "int8" and lacks_fp8(device):  # The layers then stay in 16 bits.
        wanted, plain = plain, wanted
    assert y.dtype == narrow and distance(y, wanted) < 0.5 * distance(plain, wanted)


@pytest.mark.parametrize("ratio", [1, 200, 1e6])
def test_a_small_piece_keeps_its_digits(dtype, ratio):
    def forward(m, x):
        h = m.a(x)
        return m.b(h), m.c(torch.cat([h, ratio * x], 1))

    model, x = Net(forward, a=conv(), b=conv(bias=False), c=conv(32)).eval(), image(2, 16, 8, 8)
    wanted = model(x)
    assert all(
        0.001 < distance(*pair) < 0.08 for pair in zip(spotweld.quantize(model, [x], dtype)(x), wanted, strict=True)
    )


def test_batch_statistics_behind_a_layer(dtype):
    """`gram` would multiply the filter with the input's covariance, which is far beyond the layer's limit."""
    model = nn.Sequential(conv(16, 64, 1), nn.BatchNorm2d(64, track_running_stats=False)).double().eval()
    x = 100 * image(4, 16, 8, 8).double()
    spotweld.fuse(spotweld.quantize(model, [x], dtype), rewrites={"gram": True})
    with spotweld.disabled():
        wanted = model[1](Recipe(dtype).whole(model[0], x))
    torch.testing.assert_close(model(x), wanted, rtol=1e-9, atol=1e-9)


def test_a_layer_that_shares_its_input_and_its_sum_stays_exact(dtype):
    model, x = Net(lambda m, x: m.a(x) + m.b(x) + x, a=conv(), b=conv()).double().eval(), image(2, 16, 8, 8).double()
    spotweld.quantize(model, [x], dtype, exclude=["b"])
    with spotweld.disabled():
        wanted = Recipe(dtype).whole(model.a, x) + model.b(x) + x
    torch.testing.assert_close(model(x), wanted, rtol=1e-9, atol=1e-9)


def test_a_residual_that_is_in_memory_anyway_stays_exact(dtype):
    model, x = Net(lambda m, x: m.a(x) + x, a=conv()).double().eval(), image(2, 16, 8, 8).double()
    spotweld.quantize(model, [x], dtype)
    torch.testing.assert_close(model(x), Recipe(dtype).whole(model.a, x) + x, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("switch", spotweld._core.rewrite_names())
def test_any_other_rewrite(dtype, switch):
    layers = nn.ZeroPad2d(1), nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16), nn.Upsample(scale_factor=2), conv()
    model, x = disturb(nn.Sequential(*layers)).eval(), image(2, 16, 6, 6)
    plain = model(x)
    spotweld.quantize(model, [x], dtype)
    for is_on in (False, True):
        error = distance(spotweld.fuse(model, rewrites={switch: is_on})(x), plain)
        is_narrow = is_on or switch != "quantize"
        assert 0.003 < error < 0.08 if is_narrow else error < 1e-5
        assert [not layer.reason for layer in spotweld.explain(model, x).layers] == [is_narrow] * 2


def test_a_stage_moves_half_the_bytes_on_an_h100(dtype, monkeypatch):
    """With as many convolution kernels, none of which moves single elements."""
    shortcut = nn.Sequential(conv(64, 256, 1, bias=False), nn.BatchNorm2d(256))
    blocks = nn.MaxPool2d(3, 2, 1), Bottleneck(64, 64, 1, shortcut), Bottleneck(256, 64), conv(256, 16, 1)
    plain = nn.Sequential(conv(16, 64), nn.ReLU(), *blocks).eval().to(memory_format=torch.channels_last)
    model = spotweld.quantize(copy.deepcopy(plain), [image(1, 16, 8, 8)], dtype)
    plan_for_h100(monkeypatch)
    monkeypatch.setenv("SPOTWELD_RELAYS", "0")  # They would join other layers in each type.
    with torch.autocast("cpu"):
        x = torch.empty(64, 16, 56, 56, dtype=torch.bfloat16, memory_format=torch.channels_last)
        (wide,), (narrow,) = (spotweld.explain(each, x).plans for each in (plain, model))
    cores = [[k for k in plan.kernels if "conv" in k.name or "pool" in k.name] for plan in (wide, narrow)]
    assert len(cores[0]) == len(cores[1]) == 9
    assert sum(k.bytes for k in cores[1]) < 0.52 * sum(k.bytes for k in cores[0])
    monkeypatch.undo()
    if dtype == "int8":  # Compiling takes the time, and tests/kernels has both types.
        executable = narrow._graph._recording.compile("sm_90").executable
        executable.load()
        check_machine_code(executable)
        assert not any("Route::kElement" in source for name, source, *_ in executable.kernels() if "conv" in name)
