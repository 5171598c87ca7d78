"""A fused model's plans are public ones: they can be tuned, saved and called."""

import copy
import pickle

import pytest
import torch
from torch import nn

import spotweld
from spotweld import _core
from support.comparison import EXACT


def unit():
    return nn.Sequential(nn.Conv2d(8, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU()).double()


def arguments(model, x):
    """In the order in which the ops first read them."""
    conv, norm, _ = model
    state = [norm.num_batches_tracked[None]] * norm.training + [norm.running_mean, norm.running_var]
    return {f"input{i}": t.detach() for i, t in enumerate([x, conv.weight, norm.weight, norm.bias, *state])}


def reloaded(model, x, path):
    (fused,) = spotweld.explain(model, x).plans
    fused.plan.autotune().save(path)
    return pickle.loads(pickle.dumps(spotweld.load(path)))


@torch.no_grad()
def test_inference(tmp_path):
    model, x = unit().eval(), torch.randn(2, 8, 6, 6).double()
    plan = reloaded(model, x, tmp_path / "plan.json")
    torch.testing.assert_close(plan(**arguments(model, x)), {"output0": model(x)}, **EXACT)


def test_training(tmp_path):
    model, x, seed = unit(), torch.randn(2, 8, 6, 6).double(), torch.randn(2, 8, 4, 4).double()
    plan, twin = reloaded(model, x, tmp_path / "plan.json"), copy.deepcopy(model)
    y = twin(x)
    want = [y, *torch.autograd.grad(y, [*twin.parameters()], seed)]
    got = plan(**arguments(model, x), seed0=seed)
    assert list(got) == ["output0", "gradient1", "gradient2", "gradient3"]
    torch.testing.assert_close(list(got.values()), want, **EXACT)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), **EXACT)

    arrays = {name: x.numpy() for name, x in arguments(model, x).items()}
    arrays["input5"].flags.writeable = False
    with pytest.raises(spotweld.Error, match="input5 is overwritten, so it must be a writable array"):
        plan(**arrays, seed0=seed.numpy())


def test_an_overwritten_input_has_its_own_memory():
    model, x, seed = unit(), torch.randn(2, 8, 6, 6).double(), torch.randn(2, 8, 4, 4).double()
    plan, given, row = spotweld.explain(model, x).plans[0].plan, arguments(model, x), torch.ones(32).double()
    for name, other in [("input6", row[16:24]), ("input2", row[9:17]), ("input2", row[23:31]), ("input2", row[::4])]:
        with pytest.raises(spotweld.Error, match=f"input5 is overwritten, so it must not share memory with {name}"):
            plan(**given | {"input5": row[16:24], name: other}, seed0=seed)
    assert row.eq(1).all() and model[1].num_batches_tracked == 0
    plan(**given | {"input2": row[1:16:2], "input5": row[16:24], "input6": row[24:]}, seed0=seed)
    assert row[16:].ne(1).all()


def test_switches_are_saved_with_it(tmp_path):
    model, x = spotweld.fuse(unit().eval(), rewrites={"fold_scale": False}), torch.randn(2, 8, 6, 6).double()
    assert str(reloaded(model, x, tmp_path / "plan.json")) == str(spotweld.explain(model, x).plans[0].plan)
    assert str(reloaded(unit().eval(), x, tmp_path / "plan.json")) != str(spotweld.explain(model, x).plans[0].plan)


@pytest.mark.gpu
def test_tuning_serves_the_model(tmp_path, monkeypatch):
    def step(model):
        y = model(x)
        return [y, *torch.autograd.grad(y, [x, *model.parameters()], y)]

    def kernels():
        return [kernel[:2] for kernel in spotweld.explain(model, x).plans[0]._compiled.executable.kernels()]

    monkeypatch.setenv("SPOTWELD_CACHE_DIR", str(tmp_path))
    layers = [nn.Conv2d(64, 128, 3, bias=False), nn.BatchNorm2d(128), nn.ReLU(), nn.Conv2d(128, 256, 1)]
    model = nn.Sequential(*layers).to("cuda", torch.float16, memory_format=torch.channels_last)
    x = torch.randn(32, 28, 28, 64, device="cuda").half().movedim(3, 1).requires_grad_()
    plan = spotweld.explain(model, x).plans[0].plan.autotune()
    assert list(_core.cache_usage()[0].glob("*.tuning"))
    assert kernels() == [kernel[:2] for kernel in plan._compiled.executable.kernels()]
    for got, want in zip(step(spotweld.fuse(copy.deepcopy(model))), step(model), strict=True):
        assert (got.float() - want.float()).norm() <= 0.05 * want.float().norm()
