"""What users do to a model after `fuse`."""

import copy
import inspect
import io
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import spotweld
from support.comparison import EXACT, Net, assert_one_plan, assert_same_step, block, randn, twins

X = (2, 4, 5, 5)


def test_the_model_keeps_its_modules_parameters_and_signature():
    def parts(model):
        return [*map(id, model.modules()), *map(id, model.parameters()), *model.state_dict(), repr(model)]

    model = block()
    before, signature = parts(model), inspect.signature(model.forward)
    assert spotweld.fuse(spotweld.fuse(model)) is model
    model(torch.randn(X))
    assert parts(model) == before
    assert inspect.signature(model.forward) == signature


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), saved_and_loaded])
def test_a_copy_is_fused_and_has_its_own_weights(duplicate):
    fused, plain = twins(block())
    assert_same_step(fused, plain, randn(*X))
    twin = duplicate(fused)
    for weight in fused.parameters():
        weight.data.zero_()
    assert_same_step(twin, plain, randn(*X))
    assert twin(randn(*X)).grad_fn.name() == "_FusedBackward"


CHANGES = {
    "eval": lambda m: m.eval(),
    "one norm in eval": lambda m: m[1].eval(),
    "momentum": lambda m: setattr(m[1], "momentum", None),
    "eps": lambda m: setattr(m[4], "eps", 0.5),
    "stride": lambda m: setattr(m[0], "stride", (2, 1)),
    "frozen layer": lambda m: m[0].requires_grad_(False),
    "frozen model": lambda m: m.requires_grad_(False),
    "data": lambda m: m[3].weight.data.mul_(-2),
    "new parameter": lambda m: setattr(m[3], "bias", nn.Parameter(torch.ones(4).double())),
    "no parameter": lambda m: setattr(m[0], "bias", None),
    "new buffer": lambda m: setattr(m[1], "running_var", torch.full((6,), 3.0).double()),
    "loaded": lambda m: m.load_state_dict({key: 2 * value for key, value in m.state_dict().items()}, assign=True),
    "swapped layer": lambda m: m.__setitem__(2, nn.MaxPool2d(2)),
    "appended layer": lambda m: m.append(nn.ReLU()),
    "memory format": lambda m: m.to(memory_format=torch.channels_last),
    "round trip": lambda m: m.half().double(),
}


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_takes_effect_at_the_next_call(change, training):
    fused, plain = twins(block().train(training))
    x = randn(*X)
    assert_same_step(fused, plain, x)
    for model in (fused, plain):
        CHANGES[change](model)
    assert_same_step(fused, plain, x)
    assert_one_plan(fused, x)


@pytest.mark.parametrize(
    "register",
    [
        lambda m: m.register_forward_hook(lambda _, x, y: 2 * y),
        lambda m: m.register_forward_pre_hook(lambda _, x: x[0] + 1),
        lambda m: m.register_full_backward_hook(lambda _, dx, dy: (3 * dx[0],)),
        lambda m: m.register_full_backward_pre_hook(lambda _, dy: (3 * dy[0],)),
    ],
)
def test_hooks_run_and_fusion_resumes(register):
    fused, plain = twins(nn.Sequential(block(), block()))
    x = randn(*X)
    assert_same_step(fused, plain, x)
    handles = [register(model[1][3]) for model in (fused, plain)]
    assert_same_step(fused, plain, x)
    report = spotweld.explain(fused, x)
    assert str(report).startswith("4 of 4 convolutions")
    assert len(report.plans) == 1 or fused[1][3]._backward_hooks or fused[1][3]._backward_pre_hooks
    for handle in handles:
        handle.remove()
    assert_same_step(fused, plain, x)
    y = fused(x)
    assert {node.name() for node, _ in y.grad_fn.next_functions} == {"torch::autograd::AccumulateGrad"}


def test_a_global_hook():
    model, seen = spotweld.fuse(block()), []
    model(torch.randn(X))
    with nn.modules.module.register_module_forward_hook(lambda module, x, y: seen.append(module)):
        model(torch.randn(X))
    assert seen == [*model, model]


@pytest.mark.parametrize(
    "change",
    [
        lambda conv: prune.l1_unstructured(conv, "weight", 0.5),
        parametrizations.weight_norm,
        lambda conv: setattr(conv, "forward", lambda x, inner=conv.forward: -inner(x)),
    ],
    ids=["pruning", "parametrization", "patched forward"],
)
@pytest.mark.parametrize("before", [True, False])
def test_a_layer_that_is_wrapped(change, before):
    fused, plain = twins(block())
    x = randn(*X)
    if not before:
        assert_same_step(fused, plain, x)
    for model in (fused, plain):
        change(model[0])
    if before:
        spotweld.fuse(fused)
    for _ in range(2):
        assert_same_step(fused, plain, x)
    assert spotweld.explain(fused, x).plans


def test_lazy_modules():
    model = spotweld.fuse(nn.Sequential(nn.LazyConv2d(4, 3), nn.LazyBatchNorm2d(), nn.ReLU()))
    assert model(torch.randn(X)).shape == (2, 4, 3, 3)
    assert_one_plan(model, torch.randn(X))


def test_a_subclass_keeps_its_own_forward():
    class Clamped(nn.BatchNorm2d):
        def forward(self, x):
            return super().forward(x).clamp(max=0.5)

    assert_same_step(*twins(nn.Sequential(block(), Clamped(4))), randn(*X))


def test_keywords_and_constants():
    fused, plain = twins(Net(lambda m, x, skip=None, act=False: m.block(x.relu() if act else x) + skip, block=block()))
    x, y = randn(*X), randn(*X)
    for keywords in ({"skip": y}, {"skip": 2.0}, {"act": True, "skip": y}, {"skip": y, "act": False}):
        torch.testing.assert_close(fused(x, **keywords), plain(x, **keywords), **EXACT)


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"expected a torch\.nn\.Module, got function"):
        spotweld.fuse(lambda x: x)
    with pytest.raises(spotweld.Error, match=r"no rewrite 'grem'.*gram"):
        spotweld.fuse(block(), rewrites={"grem": False})
    with pytest.raises(TypeError, match="True or False"):
        spotweld.fuse(block(), rewrites={"gram": "off"})
    with pytest.raises(TypeError, match="must map names"):
        spotweld.fuse(block(), rewrites=["gram"])


def test_imports_stay_light():
    script = """
import sys, spotweld
assert "torch" not in sys.modules
import torch
model = spotweld.fuse(torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4)))
model(torch.randn(2, 3, 5, 5)).sum().backward()
assert not {"torch._dynamo", "torchvision", "sympy"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
