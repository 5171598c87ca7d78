"""Accelerate wraps a model's forward, as a bound method, for mixed precision and for its hooks."""

import copy
import gc
import inspect
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

import spotweld
from support.comparison import Net, assert_one_plan, assert_same_step, block, randn, twins
from support.modules import disturb

accelerate = pytest.importorskip("accelerate")

X = (2, 4, 5, 5)


@pytest.fixture
def accelerator():
    """Its autocast leaves fp64 alone, so results stay exact."""
    yield accelerate.Accelerator(mixed_precision="bf16", cpu=True)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def layer_twins():
    layer = disturb(spotweld.nn.Bottleneck(4, 3, 4).double())
    return layer, spotweld.unfuse(copy.deepcopy(layer))


@pytest.fixture(
    params=[lambda: twins(block()), lambda: twins(block(), strict=True), layer_twins], ids=["fused", "strict", "layer"]
)
def prepared(request, accelerator):
    """A fused model and a plain one. Both have run, and then been prepared."""
    models = request.param()
    assert_same_step(*models, randn(*X))
    return accelerator.prepare(*models)


def pickled(model):
    return pickle.loads(pickle.dumps(model))


def assert_independent(twin, original, plain):
    for weight in original.parameters():
        weight.data.zero_()
    before = copy.deepcopy(original.state_dict())
    assert_same_step(twin, plain, randn(*X))
    torch.testing.assert_close(original.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, pickled, lambda m: AveragedModel(m).module, lambda m: pickled(copy.deepcopy(m))],
    ids=["deepcopy", "pickle", "AveragedModel", "copy of a copy"],
)
def test_a_copy_is_fused_and_has_its_own_weights(prepared, duplicate, plans):
    fused, plain = prepared
    twin = duplicate(fused)
    assert_independent(twin, fused, duplicate(plain))
    assert len(plans) == 1
    assert_one_plan(twin, randn(*X))


def test_a_copy_has_its_own_mode_and_keeps_autocast(accelerator):
    model = accelerator.prepare(spotweld.fuse(Net(lambda m, x: (m.training, torch.is_autocast_enabled("cpu")))))
    assert copy.deepcopy(model).eval()(randn(*X)) == (False, True)
    assert model(randn(*X)) == (True, True)


def test_a_copy_does_not_keep_the_original_alive(accelerator):
    model = accelerator.prepare(spotweld.fuse(block()))
    twin, original = copy.deepcopy(model), weakref.ref(model)
    accelerator.free_memory()
    del model
    gc.collect()
    assert original() is None
    assert_one_plan(twin, torch.randn(X))


@pytest.mark.parametrize("keep", [True, False])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_an_unwrapped_model_stays_fused(accelerator, prepared, keep, duplicate, plans):
    fused, plain = (accelerator.unwrap_model(copy.deepcopy(model), keep_fp32_wrapper=keep) for model in prepared)
    assert inspect.signature(fused.forward) == inspect.signature(plain.forward)
    assert_same_step(fused, plain, randn(*X))
    assert_independent(duplicate(fused), fused, duplicate(plain))
    assert len(plans) == 2


def test_an_unwrapped_model_joins_a_larger_plan(accelerator):
    fused, plain = twins(block())
    fused = accelerator.unwrap_model(accelerator.prepare(fused), keep_fp32_wrapper=False)
    assert_one_plan(spotweld.fuse(nn.Sequential(fused, nn.ReLU())), randn(*X))
    assert_same_step(fused, plain, randn(*X))


def test_fuse_after_prepare(accelerator, plans):
    fused, plain = accelerator.prepare(*(spotweld.unfuse(model) for model in twins(nn.Sequential(block()))))
    twin = copy.deepcopy(spotweld.fuse(fused))
    assert_independent(twin, fused, plain)
    assert len(plans) == 1


def test_the_roots_own_ops_count_after_prepare(accelerator):
    def prepared(groups):
        weight = nn.Parameter(torch.randn(4, 4 // groups, 3, 3))
        return accelerator.prepare(Net(lambda m, x: torch.conv2d(x, m.weight, groups=groups).relu(), weight=weight))

    model = spotweld.fuse(prepared(1), strict=True)
    assert [plan.ops for plan in spotweld.explain(model, torch.randn(X)).plans] == [("conv2d", "relu")]
    spotweld.verify(model, torch.randn(X))
    with pytest.raises(spotweld.Error, match="it is grouped"):
        spotweld.fuse(prepared(2), strict=True)(torch.randn(X))


def test_fuse_after_unwrap(accelerator):
    model = accelerator.unwrap_model(accelerator.prepare(block()), keep_fp32_wrapper=False)
    assert_one_plan(spotweld.fuse(model), torch.randn(X))


def test_new_options_reach_behind_the_wrapper(accelerator):
    model = accelerator.prepare(spotweld.fuse(nn.Sequential(nn.GroupNorm(2, 4, eps=-1e-9))))
    assert model(torch.randn(X)).shape == X
    with pytest.raises(spotweld.Error, match="strict=True"):
        copy.deepcopy(spotweld.fuse(model, strict=True))(torch.randn(X))


def test_unfuse_reaches_behind_the_wrapper(prepared, plans):
    fused, plain = prepared
    assert_same_step(spotweld.unfuse(fused), plain, randn(*X))
    assert not plans
    assert b"spotweld._fuse" not in pickle.dumps(fused)


def test_a_compiled_copy(accelerator, plans):
    torch.compiler.reset()
    fused, plain = accelerator.prepare(*twins(block()))
    twin = copy.deepcopy(fused)
    twin.compile(backend="aot_eager")
    assert_independent(twin, fused, plain)
    assert len(plans) == 1


def test_a_copy_of_a_model_with_a_hook(plans):
    fused, plain = twins(block())
    assert_same_step(fused, plain, randn(*X))
    accelerate.hooks.add_hook_to_module(fused, accelerate.hooks.ModelHook())
    assert_independent(copy.deepcopy(fused), fused, plain)
    assert len(plans) == 2
