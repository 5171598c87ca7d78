"""Whatever a forward runs, and whatever changes between calls, results and side effects are the plain model's."""

import sys
import types

import pytest
import torch
from torch.utils._pytree import tree_map_only

import spotweld
from fuzzing import forwards


def history(source, changes, device, fuse):
    """All that a user can see of each call. The model has globals and classes of its own."""
    torch.manual_seed(0)
    with pytest.MonkeyPatch.context() as patches:
        patches.setitem(sys.modules, "generated", module := types.ModuleType("generated"))
        names = vars(module)
        names.update(patch=patches.setattr, DEVICE=device)
        exec(source, names)
        model, seen = fuse(names["model"]), []
        for change in changes:
            exec(change, names)
            x = names["x"].requires_grad_()
            y = model(x, x if names["is_same"] else x.detach().cos())
            leaves = [x, *(weight for weight in model.parameters() if weight.requires_grad)]
            gradients = torch.autograd.grad(y.sin().sum(), leaves, allow_unused=True)
            state = [(m.calls, m.kept[:], m.norm.training) for m in (model, model.blocks[0])]
            marks = type(y).__name__, vars(y), y.stride()
            call = y, gradients, dict(model.state_dict()), state, names["LOG"][:], torch.get_rng_state()
            seen.append((repr(marks), tree_map_only(torch.Tensor, snapshot, call)))
    return seen


def snapshot(tensor):
    return tensor.detach().as_subclass(torch.Tensor).clone()


def assert_same(got, want):
    if isinstance(want, dict):
        got, want = list(got.items()), list(want.items())
    if isinstance(want, (list, tuple)):
        for pair in zip(got, want, strict=True):
            assert_same(*pair)
    elif isinstance(want, torch.Tensor) and want.is_floating_point():
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        assert (got - want).abs().max() <= 1e-9 * max(want.abs().max(), 1)
    elif isinstance(want, (torch.Tensor, float)):
        torch.testing.assert_close(got, want)
    else:
        assert got == want


def check(source, changes, device):
    print(source.removeprefix(forwards.PRELUDE), *changes, sep="\n\n")
    want = history(source, changes, device, lambda model: model)
    assert_same(history(source, changes, device, spotweld.fuse), want)


@pytest.mark.parametrize("seed", range(50))
def test_a_random_forward(seed, device, plans):
    source, changes = forwards.write(seed)
    check(source, ["", "", *changes, ""], device)
    assert plans or "self.body(" not in source.removeprefix(forwards.PRELUDE)


@pytest.mark.parametrize("line", range(len(forwards.AWKWARD)))
def test_each_awkward_line(line, device, plans):
    source = forwards.program([], ["y = self.body(y)", forwards.AWKWARD[line], "y = self.other(y)"])
    check(source, ["", "", "m.flag, is_same, x.scale, m.spare.weight = True, True, 2, m.norm.weight"], device)
    assert plans


@pytest.mark.parametrize("change", range(len(forwards.CHANGES)))
def test_each_change_of_a_plain_forward(change):
    is_traced = "assert 'forward' not in vars(model) or model.forward._traces.kept[0].interpreter"
    check(forwards.program([], forwards.PLAIN), ["", f"{is_traced}\n{forwards.CHANGES[change]}"], "cpu")
