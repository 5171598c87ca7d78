"""Under `create_graph`, backward runs a plan's ops again in PyTorch."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint

import spotweld
from support.comparison import EXACT, Net, block, randn, twins
from support.modules import is_fused

X = (3, 4, 5, 5)


def penalty(model, x):
    """R1, with all that a user can see after its backward pass."""
    torch.manual_seed(1)
    x = x.detach().requires_grad_()
    y = model(x)
    (slope,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
    (slope.square().sum() + y.sum()).backward()
    return slope, x.grad, [w.grad for w in model.parameters()], model.state_dict(), torch.get_rng_state()


def residual(forward=lambda m, x: (m.last(y := m.first(x).sin()) + y).tanh() + x):
    return Net(forward, first=block(), last=block())


def critic():
    first, last = nn.Conv2d(4, 16, 3, 2, 1), nn.Conv2d(16, 1, 3)
    return nn.Sequential(parametrizations.spectral_norm(first), nn.LeakyReLU(0.2, inplace=True), last)


MODELS = {
    "training": block,
    "eval": lambda: block().eval(),
    "a cumulative average": lambda: nn.Sequential(block(), nn.BatchNorm2d(4, momentum=None)),
    "dropout": lambda: nn.Sequential(block(), nn.Dropout(), block()),
    "inputs that depend on each other": residual,
    "one tensor twice": lambda: Net(lambda m, x: m.inner(x, x), inner=Net(lambda m, a, b: m.f(a) * b, f=block())),
    "an operand that only gives a type": lambda: residual(lambda m, x: m.first(x).type_as(x.sin())),
    "an unused output": lambda: residual(lambda m, x: m.pair(m, x)[0]),
    "a checkpoint": lambda: residual(
        lambda m, x: checkpoint(lambda y: m.pair(m, y.sin())[0], m.last(x), use_reentrant=False)
    ),
    "a critic": critic,
    "a layer": lambda: spotweld.nn.Bottleneck(4, 3, 4),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_gradient_penalty(name, device, plans):
    model = MODELS[name]().to(device)
    model.pair = lambda m, x: (m.first(x), m.last(x.detach()))
    (fused, plain), x = twins(model), randn(*X).to(device)
    torch.testing.assert_close(penalty(fused, x), penalty(spotweld.unfuse(plain), x), **EXACT)
    assert plans or device == "cuda"  # It has no convolution in fp64.


def test_under_autocast(device, plans):
    plain = nn.Sequential(nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32), nn.SiLU(), nn.Conv2d(32, 16, 1))
    fused, x = spotweld.fuse(copy.deepcopy(plain.to(device))), torch.randn(4, 16, 8, 8, device=device)
    narrowed = torch.autocast(device, torch.bfloat16)(lambda m, x: m.inner(x))
    got, want = (torch.cat([g.flatten() for g in penalty(Net(narrowed, inner=m), x)[2]]) for m in (fused, plain))
    assert plans and (got - want).norm() <= 8 * torch.finfo(torch.bfloat16).eps * want.norm()


def test_third_derivatives_and_those_of_weights():
    found, x = [], randn(*X)
    for model in twins(nn.Sequential(nn.Conv2d(4, 4, 3), nn.Tanh(), nn.Conv2d(4, 2, 1), nn.Sigmoid())):
        value = model(x).sin().sum()
        for _ in range(3):
            slopes = torch.autograd.grad(value, [x, *model.parameters()], create_graph=True)
            value = sum(slope.square().sum() for slope in slopes).sqrt()
        found.append(value)
    torch.testing.assert_close(*found, **EXACT)


def test_a_hook_runs_once():
    model, x, seen = spotweld.fuse(block().double()), randn(*X), []
    x.register_hook(seen.append)
    torch.autograd.grad(model(x).sum(), x, create_graph=True)
    assert len(seen) == 1


def shortcut():
    """Backward does not read the second input."""
    return spotweld.fuse(Net(lambda m, x, skip: (m.block(x) + skip).tanh() * 2, block=block()).double())


@pytest.mark.parametrize("victim", [lambda model, skip: skip, lambda model, skip: model.block[0].bias])
def test_an_overwritten_input_is_an_error(victim):
    model, x, skip = shortcut(), randn(*X), randn(*X).clone()
    y = model(x, skip)
    victim(model, skip).detach().zero_()
    torch.autograd.grad(y.sum(), x, retain_graph=True)
    with pytest.raises(spotweld.Error, match=r"overwritten.*spotweld\.disabled\(\)"):
        torch.autograd.grad(y.sum(), x, create_graph=True)

    with spotweld.disabled():
        y = model(x, skip)
    victim(model, skip).detach().zero_()
    assert torch.autograd.grad(y.sum(), x, create_graph=True)[0].requires_grad


def test_an_inference_tensor():
    with torch.inference_mode():
        skip = randn(*X, grad=False)
    fused = shortcut()
    models = [Net(lambda m, x: m.inner(x, skip), inner=m) for m in (fused, spotweld.unfuse(copy.deepcopy(fused)))]
    torch.testing.assert_close(*[penalty(model, torch.ones(X).double().cumsum(3)) for model in models], **EXACT)


def test_unused_they_copy_nothing():
    model, x, skip, packed = shortcut(), randn(*X), randn(*X).clone(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: packed.append(t.data_ptr()) or t, lambda t: t):
        assert is_fused(model(x, skip))
    assert skip.data_ptr() not in packed
    seed = torch.ones_like(x)
    with profile(activities=[ProfilerActivity.CPU]) as trace:
        torch.autograd.grad(model(x, skip), x, seed)
    assert not {"aten::clone", "aten::copy_"} & {event.name for event in trace.events()}


def test_an_input_is_freed():
    model, x, storages = shortcut(), randn(*X), []

    def run(x):
        skip = x.sin()
        storages.append(weakref.ref(skip.untyped_storage()))
        return skip.add_(model(x, skip)).sum()

    run(x)
    losses = [run(x), checkpoint(run, x, use_reentrant=False)]
    gc.collect()
    assert [storage() is None for storage in storages] == [True, False, True]
    losses[0].backward()
    assert storages[1]() is None


def test_weights_that_are_frozen_after_the_call():
    def forward(m, x):
        y = m.last(m.first(x))
        m.last.requires_grad_(False)
        return y

    fused, plain = twins(residual(forward))
    x = randn(*X)
    torch.testing.assert_close(penalty(fused, x), penalty(plain, x), **EXACT)


@pytest.mark.parametrize("part", ["first", "last", "last.0", "last.1"])
def test_weights_that_are_thawed_after_the_call(part):
    """As a critic's are, around the generator's step."""
    models = twins(residual())
    for model in models:
        model.get_submodule(part).requires_grad_(False)
        model.register_forward_hook(lambda module, *_: module.requires_grad_() and None)
    x = randn(*X)
    torch.testing.assert_close(*[penalty(model, x) for model in models], **EXACT)
