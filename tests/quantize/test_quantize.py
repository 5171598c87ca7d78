"""`quantize`: which layers it takes, how a quantized model lives with the rest of PyTorch, and bad input."""

import copy
import io
import pickle
from collections import namedtuple
from fractions import Fraction

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.data import DataLoader, TensorDataset

import spotweld
from spotweld._fuse.calibration import calibration_of
from spotweld._fuse.region import region_of
from spotweld._fuse.strict import StrictRegion
from support.comparison import Net
from support.direct import Direct
from support.marks import NEEDS_TORCHSCRIPT
from support.modules import disturb, image

CALIBRATIONS = [(1, "int8"), (3, "int8"), (2, "int8"), (1, "float8_e4m3")]  # The batch's scale, and the type.


def conv(inputs=16, outputs=16, **options):
    return nn.Conv2d(inputs, outputs, 3, padding=1, **options)


def network():
    return disturb(nn.Sequential(conv(3), nn.ReLU(), conv(), nn.BatchNorm2d(16), nn.ReLU(), conv())).eval()


def error(y, reference):
    return ((y - reference).norm() / reference.norm()).item()


def reasons(model, *inputs):
    return {layer.module: layer.reason for layer in spotweld.explain(model, *inputs).layers}


def limits(model):
    return [each.limit for each in map(calibration_of, model.modules()) if each]


@pytest.fixture
def x():
    return image(4, 3, 8, 8)


@pytest.fixture
def plain():
    return network()


@pytest.fixture
def model(plain, x):
    return spotweld.quantize(copy.deepcopy(plain), [x])


def test_explain_shows_each_layers_type_and_error(model, plain, x):
    report = spotweld.explain(model, x)
    stem, *others = report.layers
    assert (stem.module, stem.dtype, stem.error) == ("0", "float32", None) and "multiple of 16" in stem.reason
    assert [(layer.module, layer.dtype, layer.reason) for layer in others] == [("2", "int8", ""), ("5", "int8", "")]
    assert "2 of 3 layers in 8 bits" in repr(report) and f"{others[0].error:.2%}" in repr(report)
    y = plain(x)
    predicted = sum(layer.error**2 for layer in others) ** 0.5
    assert (model(x) - y).norm() / (y - y.mean()).norm() == pytest.approx(predicted, rel=0.15)


def test_a_layer_that_would_lose_too_much_stays():
    """Its own result is as good as the other's, but the model then keeps only a small difference."""
    model = Net(lambda m, x: m.a(x) + 100 * (m.b(x) - m.c(x)), a=conv(), b=conv(), c=conv()).eval()
    model.c.load_state_dict(model.b.state_dict())
    x = image(2, 16, 8, 8)
    wanted = model(x)
    spotweld.quantize(model, [x])
    assert reasons(model, x) == {"a": "", "b": "it would lose too much", "c": "it would lose too much"}
    assert error(model(x), wanted) < 0.02


@pytest.mark.parametrize("first", ["another branch", "zeros"])
def test_an_error_is_measured_on_a_batch_that_shows_it(first):
    def forward(m, x, more=True):
        return m.a(x) + 100 * (m.b(x) - m.c(x)) if more else m.a(x)

    model, x = Net(forward, **{name: conv(bias=False) for name in "abc"}).eval(), image(2, 16, 8, 8)
    model.c.load_state_dict(model.b.state_dict())
    spotweld.quantize(model, [0 * x if first == "zeros" else (x, False), x], budget=Fraction(1, 10))
    assert reasons(model, x) == {"a": "", "b": "it would lose too much", "c": "it would lose too much"}


def test_the_budget_decides_how_many_layers_take_8_bits():
    model, x = nn.Sequential(*(conv(bias=False) for _ in range(6))).eval(), image(2, 16, 8, 8)
    wanted, counts = model(x), []
    for budget in (0.06, float("inf")):
        spotweld.quantize(model, [x], "float8_e4m3", budget=budget)
        counts.append(list(reasons(model, x).values()).count(""))
        assert error(model(x), wanted) < 1.2 * budget
    assert 0 < counts[0] < counts[1] == 6


@pytest.mark.parametrize("budget", [0, -1, float("nan"), "3%", None, True])
def test_a_budget_is_a_positive_number(budget):
    with pytest.raises(spotweld.Error, match="the budget must be a number above 0"):
        spotweld.quantize(conv(), [image(2, 16, 8, 8)], budget=budget)


def test_layers_that_gain_nothing_or_were_not_seen_stay():
    def forward(m, x, more=False):
        y = m.dead(m.main(x) * 0) + m.grouped(x) + m.main(x)
        return m.head((m.rare(y) if more else y).mean((2, 3)))

    layers = {"main": conv(), "dead": conv(), "rare": conv(), "grouped": conv(32, 32, groups=2)}
    layers["grouped"] = nn.Sequential(conv(16, 32), layers["grouped"], conv(32))
    model, x = Net(forward, **layers, head=nn.Linear(16, 16)).eval(), image(2, 16, 8, 8)
    spotweld.quantize(model, [x])
    assert calibration_of(model.grouped[1]).objection == "it is grouped"
    found = reasons(model, x, True)
    assert not found["main"] and "zero" in found["dead"] and "reach" in found["rare"] and "rows" in found["head"]


def test_int8_clips_only_outliers():
    x = image(64, 16, 32, 32).exp()  # Its long tail is no reason to clip.
    tail, outlier = x.clamp(max=60), x.clamp(max=60).index_put((torch.tensor(0),) * 4, torch.tensor(200.0))
    assert limits(spotweld.quantize(conv(), [tail])) == [60]
    assert 60 <= limits(spotweld.quantize(conv(), [outlier] + [tail] * 30))[0] < 150


def test_exclude(plain, x):
    assert reasons(spotweld.quantize(copy.deepcopy(plain), [x], exclude=["5"]), x)["5"] == "it is excluded"
    fused = spotweld.quantize(spotweld.fuse(copy.deepcopy(plain), exclude=["5"], strict=True), [x])
    assert [item.module for item in spotweld.explain(fused, x).unfused] == ["5"] and not reasons(fused, x)["2"]
    with pytest.warns(UserWarning, match="no layer of this Sequential will run in 8 bits: .*it is excluded"):
        nothing = spotweld.quantize(copy.deepcopy(plain), [x], exclude=["2", "5"])
    torch.testing.assert_close(nothing(x), plain(x))


@pytest.mark.parametrize("wrap", [torch.compile, nn.Sequential])
def test_a_fused_part_keeps_its_options(plain, x, wrap):
    spotweld.quantize(whole := wrap(spotweld.fuse(plain, exclude=["5"], strict=True)).eval(), [x])
    assert isinstance(region_of(plain), StrictRegion) and calibration_of(plain[5]).objection == "it is excluded"
    report = spotweld.explain(whole, x)
    assert [item.reason for item in report.unfused] == ["it is excluded"] and report.layers[1].dtype == "int8"


def test_only_eval_calls_without_gradients_are_in_8_bits(model, plain, x):
    y = model(x)
    assert error(y, plain(x)) > 1e-3
    with torch.inference_mode():
        assert torch.equal(model(x), y)
    with spotweld.disabled():
        assert torch.equal(model(x), plain(x))
    with torch.enable_grad():
        assert reasons(model, x)["2"] == "gradients are enabled"
        torch.testing.assert_close(*[torch.autograd.grad(m(x).mean(), m[2].weight) for m in (model, plain)])
    model[2].train(), model[5].train()
    assert reasons(model, x)["2"] == "it is in training mode"
    torch.testing.assert_close(model(x), plain(x))
    assert torch.equal(model.eval()(x), y)


def test_calibrating_changes_nothing_else(plain, x):
    model, seed = plain.train(), torch.get_rng_state()
    model.insert(1, nn.Dropout())
    model.insert(0, nn.ReLU(inplace=True))
    state, before = copy.deepcopy(model.state_dict()), x.clone()
    assert spotweld.quantize(model, [x]) is model and all(module.training for module in model.modules())
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(x, before) and torch.equal(torch.get_rng_state(), seed)


def test_weights_are_read_at_each_call(model, plain, x):
    model(x)
    for each in (model, plain):
        each[5].weight.data.mul_(-50)
        each[2].weight.data[:4] = 0
        each[3].weight.data[4] = 0
    assert error(model(x), plain(x)) < 0.03


def test_copies_and_pickles_stay_quantized(model, x):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    twins = copy.deepcopy(model), pickle.loads(pickle.dumps(model)), torch.load(file, weights_only=False)
    assert all(torch.equal(twin(x), model(x)) for twin in (*twins, spotweld.fuse(copy.deepcopy(model))))


def test_unfuse_undoes_it(model, plain, x):
    model(x)
    assert b"spotweld" not in pickle.dumps(spotweld.unfuse(model))
    torch.testing.assert_close(spotweld.fuse(model)(x), plain(x))


def traced(inner):
    return inner


def deferred(inner):
    return Net(lambda m, x: print(end="") or m.inner(x), inner=inner).eval()


def hooked(inner):
    inner[2].register_forward_hook(lambda *_: None)
    return inner


class Talkative(nn.Conv2d):
    def forward(self, x):
        print(end="")
        return super().forward(x)


def subclassed(inner):
    inner[2].__class__ = Talkative
    return inner


@pytest.mark.parametrize("wrap", [traced, deferred, hooked, subclassed])
def test_calibrating_again_reaches_every_kind_of_forward(plain, x, wrap):
    wanted = [spotweld.quantize(copy.deepcopy(plain), [x * scale], dtype)(x) for scale, dtype in CALIBRATIONS]
    model = spotweld.fuse(wrap(plain))
    model(x)
    for (scale, dtype), y in zip(CALIBRATIONS, wanted, strict=True):
        assert torch.equal(spotweld.quantize(model, [x * scale], dtype)(x), y)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_under_torch_compile(plain, x, backend, plans):
    torch.compiler.reset()
    compiled = torch.compile(spotweld.fuse(plain), backend=backend, fullgraph=True)
    wide = compiled(x)
    for scale, dtype in CALIBRATIONS[: 4 if backend == "aot_eager" else 1]:
        spotweld.quantize(compiled, [x * scale], dtype)
        plans.clear()
        assert torch.equal(y := compiled(x), plain(x)) and len(plans) == 2 and error(y, wide) > 1e-3
    plain[2].train(), plain[5].train()
    assert torch.equal(compiled(x), wide)


def test_export(model, x, tmp_path):
    plan = spotweld.export(model, x)
    plan.save(tmp_path / "model.json")
    assert torch.equal(spotweld.load(tmp_path / "model.json")(input=x)["output"], model(x))
    steps = plan._compiled.executable.steps()
    assert not any("abs" in step["ops"] for step in steps) and len(steps) == 3  # The weights were rounded at load.


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "float16", "limit": 1.0}, "expected int8 or an FP8 type, got float16"),
        ({"dtype": "int8", "limit": 0.0}, "the limit must be from"),
        ({"dtype": "int8", "limit": float("nan")}, "the limit must be from"),
    ],
)
def test_a_bad_calibration_in_a_graph(options, message):
    graph = spotweld.Graph()
    w = graph.input("w", (16, 16), "float32")
    with pytest.raises(spotweld.Error, match=message):
        graph._recording.add("calibrated", [w._id], options)


def test_a_gradient_is_not_clipped_at_the_limit_of_the_input():
    direct, values = Direct(), (torch.rand(16, 16), torch.randn(16, 16), 100 * torch.randn(16, 16))
    x, w, dy = map(direct.input, values)
    (dx,) = direct.run(x.add("linear", w.add("calibrated", dtype="int8", limit=1.0)).add("gradient", x, dy))
    assert error(dx, values[2] @ values[1]) < 1e-5


def test_a_scale_stays_in_front_of_the_limit():
    """`balance_scale` would move it into the filter."""
    direct = Direct()
    values = [each.half() for each in (100 * torch.rand(16, 16), torch.full([16], 0.01), torch.randn(16, 16))]
    x, scale, w = map(direct.input, values)
    y = x.add("mul", scale).add("matmul", w.add("calibrated", dtype="int8", limit=1.0))
    result, _ = direct.run(y, x.add("fma", scale, scale))
    assert 1e-3 < error(result, (values[0] * values[1]).float() @ values[2].float()) < 0.02


def test_verify_checks_the_wide_plans(model, x):
    spotweld.verify(model, x)
    assert not reasons(model, x)["2"]


def test_parts_of_two_types():
    model, x = nn.Sequential(conv(), nn.ReLU(), conv()).eval(), image(2, 16, 8, 8)
    wanted = model(x)
    spotweld.quantize(model[0], [x]), spotweld.quantize(model[2], [x], torch.float8_e4m3fn)
    assert reasons(spotweld.fuse(model), x) == {"0": "", "2": "its plan has another type"}
    assert 1e-3 < error(model(x), wanted) < 0.02


def test_computed_and_shared_weights():
    shared, x = conv(), image(2, 16, 8, 8)
    model = nn.Sequential(parametrizations.weight_norm(conv()), nn.ReLU(), shared, nn.ReLU(), shared).eval()
    wanted = model(x)
    spotweld.quantize(model, [x])
    assert [layer.dtype for layer in spotweld.explain(model, x).layers] == ["int8"] * 3
    assert 1e-3 < error(model(x), wanted) < 0.03


def test_a_layer_of_spotwelds():
    model, x = disturb(spotweld.nn.Bottleneck(64, 16, 64)).eval(), image(2, 64, 8, 8)
    wanted = model(x)
    y = spotweld.quantize(model, [x])(x)
    assert list(reasons(model, x).values()) == [""] * 3 and 1e-4 < error(y, wanted) < 0.02
    torch.compiler.reset()
    assert torch.equal(torch.compile(model, backend="aot_eager")(x), y)


def test_the_forms_of_batches(plain, x):
    wanted = limits(spotweld.quantize(copy.deepcopy(plain), x.split(2)))
    loader = DataLoader(TensorDataset(x, torch.arange(4)), 2)
    with torch.inference_mode():
        frozen = [half.clone() for half in x.split(2)]
    forms = loader, ({"input": half} for half in x.split(2)), [(x[:2],), (x[2:2],), (x[2:],)], frozen
    assert all(
        limits(spotweld.quantize(copy.deepcopy(plain), batches)) == pytest.approx(wanted, 0.01) for batches in forms
    )


def test_labels_are_left_out_behind_a_wrapper(model, plain, x):
    assert limits(spotweld.quantize(torch.compile(plain), [(x, torch.arange(4))])) == limits(model)


def test_a_batch_in_other_containers_stays_as_it_is(plain, x):
    model, before = Net(lambda m, pair: m.inner(pair.image.relu_()), inner=plain).eval(), x.clone()
    spotweld.quantize(model, [[namedtuple("Pair", "image size")(x, x.shape)]])
    assert torch.equal(x, before)


def test_a_forward_that_casts_to_16_bits(plain, x):
    model = Net(lambda m, x: m.inner(x.bfloat16() / 255) @ m.mix, inner=plain.bfloat16(), mix=torch.eye(8).bfloat16())
    wanted = model.eval()(pixels := (50 * x).abs().byte())
    spotweld.quantize(model, [pixels])
    assert not reasons(model, pixels)["inner.2"] and error(model(pixels), wanted) < 0.03


def test_types_and_autocast_do_not_change_the_calibration(plain, x):
    plain, x = plain.bfloat16(), x.bfloat16()
    wanted = limits(spotweld.quantize(copy.deepcopy(plain).float(), [x.float()]))
    with torch.autocast("cpu"), torch.enable_grad():
        assert limits(spotweld.quantize(plain, [x])) == wanted
    assert plain(x).dtype == plain[0].weight.dtype == torch.bfloat16


def test_it_shows_progress(plain, x, capsys):
    spotweld.quantize(plain, [x, x])
    shown = capsys.readouterr()
    assert "quantize" in shown.err and "batch" in shown.err and "layer" in shown.err and not shown.out


def failing(x):
    yield x
    raise OSError("the disk is gone")


BAD = {
    "no batches": (lambda x: {"batches": []}, spotweld.Error, "there are no batches"),
    "a spent iterator": (lambda x: {"batches": iter(())}, spotweld.Error, "there are no batches"),
    "NaN": (lambda x: {"batches": [x, x.log()]}, spotweld.Error, "batch 2 has a NaN"),
    "infinity": (lambda x: {"batches": [x / 0]}, spotweld.Error, "on batch 1, NaN or infinity reaches 0"),
    "empty": (lambda x: {"batches": [x[:0]]}, spotweld.Error, "returns no floating-point number for batch 1"),
    "a tensor": (lambda x: {"batches": x}, TypeError, r"such as \[x\], got Tensor"),
    "nothing": (lambda x: {"batches": None}, TypeError, "got NoneType"),
    "an array": (lambda x: {"batches": [x.numpy()]}, TypeError, "batch 1 holds no tensor; it is a ndarray"),
    "a wrong shape": (lambda x: {"batches": [x, x[:, :2]]}, RuntimeError, "channels"),
    "a failing loader": (lambda x: {"batches": failing(x)}, OSError, "the disk is gone"),
    "a type": (lambda x: {"dtype": "int4"}, spotweld.Error, '"int8" or "float8_e4m3", got \'int4\''),
    "a name": (lambda x: {"exclude": ["head"]}, spotweld.Error, "quantize: cannot exclude 'head'"),
    "one name": (lambda x: {"exclude": "2"}, TypeError, "quantize: exclude takes a list"),
}


@pytest.mark.parametrize("case", BAD)
def test_an_error_leaves_the_model_as_it_was(model, plain, x, case):
    options, kind, message = BAD[case]
    y = model(x)
    for each in (model, plain):
        with pytest.raises(kind, match=message):
            spotweld.quantize(each, **{"batches": [2 * x]} | options(x))
    assert torch.equal(model(x), y) and not region_of(plain) and not limits(plain)


@NEEDS_TORCHSCRIPT
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_model_without_python(plain, x):
    with pytest.raises(spotweld.Error, match="quantize: the model is TorchScript"):
        spotweld.quantize(torch.jit.script(plain), [x])


def test_a_model_without_weights(plain, x):
    with pytest.raises(spotweld.Error, match=r"quantize: 0\.weight is on the meta device"):
        spotweld.quantize(plain.to("meta"), [x])


def test_a_nan_in_the_last_weights(plain, x):
    plain[5].weight.data[0] = torch.nan
    with pytest.raises(spotweld.Error, match="on batch 1, the model returns NaN"):
        spotweld.quantize(plain, [x])


def test_inputs_beyond_the_calibration_saturate(model, x):
    assert model(1e6 * x).isfinite().all()
    assert model(x[:0]).shape == (0, 16, 8, 8) and model(image(1, 3, 5, 11)).shape == (1, 16, 5, 11)
