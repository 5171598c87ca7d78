"""Which forwards are traced once, and Python that a trace could freeze or drop."""

import collections
import dis
import gc
import inspect
import random
import types
import warnings
import weakref

import numpy as np
import pytest
import torch
import torchvision
from torch import nn

import spotweld
from spotweld._fuse.tracing.rules import objection_to
from spotweld._fuse.tracing.sandbox import Sandbox
from support.comparison import Net, assert_one_plan, assert_same_step, block, check, randn, twins
from support.modules import is_fused

X = (2, 4, 5, 5)
ACTIVATE = False
SETTINGS = {"activate": False}
LOG = []


class Switched(nn.Module):
    activate = False

    def __init__(self):
        super().__init__()
        self.block = block()
        self.flag = False
        self.flags = [False]

    def forward(self, x):
        return self.block(x).relu() if self.flag or self.flags[0] or self.activate or ACTIVATE else self.block(x)


@pytest.mark.parametrize(
    "switch",
    [
        lambda patch, model: patch.setattr(model, "flag", True),
        lambda patch, model: model.flags.insert(0, True),
        lambda patch, model: patch.setattr(model, "activate", True),
        lambda patch, model: patch.setattr(Switched, "activate", True),
        lambda patch, model: patch.setitem(globals(), "ACTIVATE", True),
        lambda patch, model: patch.setattr(Switched, "forward", lambda self, x: self.block(x).relu()),
    ],
    ids=["attribute", "list", "new attribute", "class attribute", "global", "method"],
)
def test_a_switch_is_followed(monkeypatch, switch):
    fused, plain = twins(Switched())
    x = randn(*X)
    assert_same_step(fused, plain, x)
    for model in (fused, plain):
        switch(monkeypatch, model)
    assert fused(x).min() == plain(x).min() == 0
    assert_one_plan(fused, x)


def test_a_closure_is_followed():
    activate = False
    model = spotweld.fuse(Net(lambda m, x: m.block(x).relu() if activate else m.block(x), block=block()))
    assert model(torch.randn(X)).min() < 0
    activate = True
    assert model(torch.randn(X)).min() == 0


@pytest.mark.parametrize("read", [lambda m: SETTINGS["activate"], lambda m: m.config.activate])
def test_mutable_settings_are_read_at_each_call(monkeypatch, read):
    config = types.SimpleNamespace(activate=False)
    model = Net(lambda m, x: m.block(x).relu() if m.read(m) else m.block(x), block=block(), config=config, read=read)
    assert spotweld.fuse(model)(torch.randn(X)).min() < 0
    monkeypatch.setitem(SETTINGS, "activate", True)
    config.activate = True
    assert model(torch.randn(X)).min() == 0


class Config:
    scale = 1

    def __init__(self):
        self.inner = types.SimpleNamespace(scale=1)
        self.factor = 1

    @property
    def product(self):
        return self.scale * self.factor * self.inner.scale * getattr(self, "extra", 1)


@pytest.mark.parametrize(
    "double",
    [
        lambda patch, model: patch.setattr(model.config, "factor", 2),
        lambda patch, model: patch.setattr(model.config, "scale", 2),
        lambda patch, model: patch.setattr(model.config, "extra", 2, raising=False),
        lambda patch, model: patch.setattr(model.config.inner, "scale", 2),
        lambda patch, model: patch.setattr(model.config, "inner", types.SimpleNamespace(scale=2)),
        lambda patch, model: patch.setattr(model, "config", Config()) or patch.setattr(model.config, "factor", 2),
        lambda patch, model: patch.setattr(Config, "scale", 2),
        lambda patch, model: patch.setattr(Config, "product", property(lambda _: 2)),
    ],
    ids=["value", "override", "new name", "inner value", "inner object", "object", "class", "property"],
)
def test_a_configuration_is_traced_and_followed(monkeypatch, double):
    model, x = (
        spotweld.fuse(Net(lambda m, x: m.block(x) * m.config.product, block=block(), config=Config())),
        torch.randn(X),
    )
    y = model(x)
    double(monkeypatch, model)
    torch.testing.assert_close(model(x), 2 * y)
    assert_one_plan(model, x)


class Counter:
    def __init__(self):
        self.calls = 0
        self.history = []

    def step(self):
        self.calls += 1
        return self.calls

    next = property(step)

    def __getattr__(self, name):
        if name != "following":
            raise AttributeError(name)
        return self.step()


@pytest.mark.parametrize(
    "read",
    [
        lambda counter: counter.step(),
        lambda counter: counter.next,
        lambda counter: counter.following,
        lambda counter: counter.history.append(0) or len(counter.history),
        lambda counter: isinstance(counter, Counter) and counter.step(),
    ],
    ids=["method", "property", "getattr", "list", "isinstance"],
)
def test_an_object_that_computes_is_asked_once_per_call(read):
    model = spotweld.fuse(Net(lambda m, x: m.block(x) * m.read(m.counter), block=block(), counter=Counter(), read=read))
    x = torch.randn(X)
    results = [model(x) for _ in range(3)]
    torch.testing.assert_close(results, [model.block(x) * calls for calls in (1, 2, 3)])


Pair = collections.namedtuple("Pair", ["first", "second"])


def test_a_named_tuple():
    inner = Net(lambda m, x: Pair(m.block(x), None), block=block())
    model = Net(lambda m, x: Pair(second=[m.block(m.inner(x).first)], first=x), inner=inner, block=block())
    check(model, randn(*X))
    assert type(model(randn(*X))) is Pair


@pytest.mark.parametrize(
    "split",
    [lambda y: y.chunk(2, 1), lambda y: torch.split(y, 2, -1), lambda y: y.split(2, -1), lambda y: y.unbind(dim=-1)],
)
def test_splitting_follows_the_sizes(split, traces):
    model = Net(lambda m, x: [part.relu() + 1 for part in m.split(m.block(x))], block=block(), split=split)
    fused, plain = twins(model)
    for width in (5, 2, 5):
        assert_same_step(fused, plain, randn(2, 4, 3, width))
    assert len(traces) == 2


def test_a_warning_counts_only_if_it_is_reached():
    def forward(m, x):
        if m.loud:
            warnings.warn("loud", stacklevel=1)
        return m.block(x) + x

    model = spotweld.fuse(Net(forward, block=block(), loud=False))
    assert_one_plan(model, torch.randn(X))
    model.loud = True
    with pytest.warns(UserWarning, match="loud") as caught:
        for _ in range(3):
            model(torch.randn(X))
    assert len(caught) == 3


def test_a_shared_closure_over_mutable_state():
    scales = [1]

    def scale(x):
        return x * scales[0]

    model = spotweld.fuse(Net(lambda m, x: m.used(m.block(x)), block=block(), unused=scale, used=scale))
    x = torch.randn(X)
    y = model(x)
    scales[0] = 2
    assert torch.equal(model(x), 2 * y)


def count(m, x):
    m.calls += 1


@pytest.mark.parametrize(
    ("effect", "total"),
    [
        (count, lambda m, out: m.calls),
        (lambda m, x: m.seen.append(x), lambda m, out: len(m.seen)),
        (lambda m, x: LOG.append(x), lambda m, out: len(LOG)),
        (lambda m, x: m.counter.add_(1), lambda m, out: m.counter),
        (lambda m, x: print("called"), lambda m, out: out.count("called")),
    ],
    ids=["attribute", "list", "global", "tensor", "print"],
)
def test_a_side_effect_happens_once_per_call(capsys, effect, total):
    LOG.clear()
    state = {"block": block(), "effect": effect, "calls": 0, "seen": [], "counter": torch.zeros(1)}
    model = spotweld.fuse(Net(lambda m, x: (m.effect(m, x), m.block(x))[1], **state))
    for _ in range(20):
        assert model(torch.randn(X)).grad_fn.name() == "_FusedBackward"
    assert total(model, capsys.readouterr().out) == 20


@pytest.mark.parametrize("draw", [lambda: random.random(), lambda: np.random.rand(), lambda: torch.rand(()).item()])
def test_random_numbers_are_drawn_at_each_call(draw):
    model = spotweld.fuse(Net(lambda m, x: m.block(x) * m.draw(), block=block().eval(), draw=draw))
    x = torch.randn(X)
    assert not torch.equal(model(x), model(x))


@pytest.fixture
def traces(monkeypatch):
    """Grows by one for each trace that succeeds."""
    log, trace = [], Sandbox.trace
    monkeypatch.setattr(Sandbox, "trace", lambda *args: log.append(program := trace(*args)) or program)
    return log


@pytest.mark.parametrize(
    "make",
    [
        lambda: torchvision.models.resnet18(),
        lambda: torchvision.models.mobilenet_v3_small(),
        lambda: pytest.importorskip("timm").create_model("test_resnet"),
        lambda: pytest.importorskip("timm").create_model("test_efficientnet"),
        lambda: nn.Sequential(nn.Conv2d(3, 8, 1), spotweld.nn.Bottleneck(8, 4, 8), spotweld.nn.BatchNorm2d(8)),
        lambda: Net(lambda m, x: m.layers[1:](m.layers[0](x)), layers=nn.Sequential(block(3), block(3))),
    ],
)
def test_common_models_are_plain(make, traces):
    model = spotweld.fuse(make())
    with torch.no_grad():
        for size in (32, 40, 32):
            model.train()(torch.randn(2, 3, size, size))
    assert len(traces) == 1 and sum(op.name == "conv2d" for op in traces[0].ops) > 3


def test_an_equal_constant_needs_no_new_trace(traces):
    model = spotweld.fuse(Net(lambda m, x: m.block(x) * m.scale, block=block()))
    for _ in range(3):
        model.scale = float("0.5")
        model(torch.randn(X))
    assert len(traces) == 1


def test_a_layer_that_was_replaced_is_freed():
    for forward in (lambda m, x: m.block(x), lambda m, x: (y := m.block(x)).to(y.dtype)):
        model = spotweld.fuse(Net(forward, block=block()))
        model(torch.randn(X))
        old, model.block[0] = weakref.ref(model.block[0].weight), nn.Conv2d(4, 6, 1)
        model(torch.randn(X))
        gc.collect()
        assert old() is None


def test_the_type_of_an_argument_or_a_weight_is_guarded(traces):
    def forward(m, x):
        y = m.block(x.to(x.device, m.block[0].weight.dtype))
        return y * (y.shape[1] if x.dtype == torch.float64 else 0.5)

    model = spotweld.fuse(Net(forward, block=block()))
    for weights in (torch.float32, torch.float64):
        for given in (torch.float32, torch.float64, torch.float32):
            x = torch.randn(X, dtype=given)
            torch.testing.assert_close(model.to(weights)(x), forward(model, x))
    assert len(traces) == 4


@pytest.mark.parametrize(
    "change",
    [
        lambda function: setattr(function, "__code__", (lambda x, shift: x).__code__),
        lambda function: setattr(function, "__wrapped__", lambda x: x),
    ],
)
def test_the_names_in_a_signature_are_guarded(change, traces):
    def function(x, gain):
        return x

    fused, plain = twins(
        Net(lambda m, x: m.block(x) + ("gain" in inspect.signature(function).parameters), block=block())
    )
    assert_same_step(fused, plain, randn(*X))
    assert fused.forward._traces.kept[0].interpreter and len(traces) == 1
    change(function)
    assert_same_step(fused, plain, randn(*X))


def test_the_rest_of_a_signature_is_read_at_every_call():
    def function(gain=2):
        pass

    def forward(m, x):
        return m.block(x) * getattr(inspect.signature(function).parameters["gain"], "default", 0)

    fused, plain = twins(Net(forward, block=block()))
    for function.__defaults__ in ((2,), (3,)):
        assert_same_step(fused, plain, randn(*X))


def test_a_shared_list_is_returned_itself():
    model = spotweld.fuse(Net(lambda m, x: (m.block(x), m.names), block=block(), names=["a"]))
    assert model(torch.randn(X))[1] is model.names


def test_control_flow_on_shapes():
    def forward(m, x):
        y = m.block(x)
        return y.relu() if isinstance(y, torch.Tensor) and y.ndim == 4 and y.shape[-1] > 4 else y

    fused, plain = twins(Net(forward, block=block()))
    for width in (5, 4, 5):
        assert_same_step(fused, plain, randn(2, 4, 3, width))
        assert_one_plan(fused, randn(2, 4, 3, width))


@pytest.mark.parametrize("ask", [lambda x: x.shape[-2], lambda x: x.size(2)], ids=["shape", "size"])
def test_only_the_axis_that_is_asked_for_counts(ask, traces):
    fused, plain = twins(Net(lambda m, x: m.block(x) * m.ask(x) * m.block[0].weight.numel(), block=block(), ask=ask))
    for width in range(1, 13):
        fused(randn(2, 4, 3, width))
    assert len(traces) == 1
    plain.load_state_dict(fused.state_dict())
    for height in (3, 2, 3):
        assert_same_step(fused, plain, randn(2, 4, height, 5))


@pytest.mark.parametrize(
    "ask",
    [
        lambda x: x.shape[-1],
        lambda x: x.shape[1:][2],
        lambda x: (shape := x.shape)[0] * shape[3],
        lambda x: x.size(dim=3),
        lambda x: x.transpose_(2, 3).shape[2],
    ],
)
def test_every_size_that_is_read_is_followed(ask):
    model = spotweld.fuse(Net(lambda m, x: m.ask(x) * torch.ones_like(x).relu(), ask=ask))
    for width in (5, 4):
        assert model(torch.randn(2, 4, 3, width)).max() == ask(torch.randn(2, 4, 3, width))


def test_changing_constants_end_the_planning_until_they_settle(plans):
    model = spotweld.fuse(Net(lambda m, x: m.block(x) * x.numel(), block=block()).double())
    whole = [is_fused(model(randn(2, 4, 1, width))) for width in range(1, 21)]
    assert whole == [True] * 16 + [False] * 4  # Eight traces, then eight batches.
    assert len(plans) == 20  # The block is still fused.
    assert [is_fused(model(randn(*X))) for _ in range(64)][-2:] == [True, True]


def test_a_rejected_input_does_not_end_fusion():
    def forward(m, x):
        if x.shape[1] != 4:
            raise ValueError("four channels")
        return m.block(x) + x

    model = spotweld.fuse(Net(forward, block=block()))
    with pytest.raises(ValueError, match="four channels"):
        model(torch.randn(2, 3, 5, 5))
    assert model(torch.randn(X)).grad_fn.name() == "_FusedBackward"


def test_an_attribute_of_a_tensor():
    model, x = spotweld.fuse(Net(lambda m, x: m.block(x) * getattr(x, "scale", 1), block=block())), torch.randn(X)
    y = model(x)
    for x.scale in (2, 4):
        assert torch.equal(model(x), x.scale * y)


def test_pytorchs_settings():
    def forward(m, x):
        return m.block(x) * (1 + torch.is_grad_enabled() + 2 * m.check())

    for setting in (lambda: False, lambda: torch.is_inference_mode_enabled()):
        fused, plain = twins(Net(forward, block=block().eval(), check=setting))
        for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
            with mode():
                assert_same_step(fused, plain, randn(*X, grad=False))


def test_a_hand_written_norm():
    timm = pytest.importorskip("timm")
    check(nn.Sequential(nn.Conv2d(4, 4, 1), timm.layers.BatchNormAct2d(4), block()), randn(*X))


def test_a_local_list():
    def forward(m, x):
        features = [x]
        for layer in m.layers[:2]:
            features.append(layer(features[-1]))
        return sum(features[1:], x)

    check(Net(forward, layers=nn.ModuleList([block(), block(), block()])), randn(*X))


def test_an_attribute_that_changes_at_every_call():
    fused, plain = twins(nn.Sequential(block(), Net(lambda m, x: x * m.scale, scale=0)))
    for scale in range(12):
        fused[1].scale = plain[1].scale = scale
        assert_same_step(fused, plain, randn(*X))


EQUAL_NUMBERS = [(1.0, torch.ones((), dtype=torch.float64, requires_grad=True)), (0.0, -0.0), (1, True), (1, 1.0)]


class Label(str):
    pass


def test_an_argument_is_told_from_its_subclass():
    models = twins(Net(lambda m, x, text: m.layers(x) * (2 if type(text) is str else 3), layers=block()))
    for text in ("a", Label("a")):
        assert_same_step(*models, randn(*X), text)


def by_kind(m, x, number):
    y = m.layers(x)
    return y / number if isinstance(number, (float, torch.Tensor)) else y + (2 if number is True else 3)


@pytest.mark.parametrize("numbers", EQUAL_NUMBERS, ids=str)
@pytest.mark.parametrize("place", ["attribute", "child", "list", "argument"])
def test_equal_numbers_are_told_apart(numbers, place):
    def forward(m, x, *given):
        holder = m.layers if place == "child" else m
        return by_kind(m, x, given[0][0] if given else m.numbers[0] if place == "list" else holder.number)

    models, x = twins(Net(forward, layers=block())), randn(3, 4, 5, 5)
    for number in numbers:
        for model in models:
            if place == "list":
                model.numbers = [number]
            elif place != "argument":
                (model.layers if place == "child" else model).number = number
        outputs = [model(x, *[(number,)] * (place == "argument")) for model in models]
        torch.testing.assert_close(*outputs)
    if isinstance(number, torch.Tensor):
        torch.testing.assert_close(*[torch.autograd.grad(y.sum(), number) for y in outputs])


def test_the_first_instruction_is_checked_too():
    """In Python 3.10 it may be a `try`."""
    code = compile("global name; del name", "", "exec")
    start = next(step.offset for step in dis.get_instructions(code) if step.opname == "DELETE_GLOBAL")
    assert objection_to(code.replace(co_code=code.co_code[start:]), frozenset()) == "sets a global"


def test_a_size_that_depends_on_a_type():
    fused, plain = twins(Net(lambda m, x: m.block(x) * x.view(torch.int32).shape[-1], block=block()))
    assert_same_step(fused, plain, randn(*X))
