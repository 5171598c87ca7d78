"""The norm that layers call, on one rank: traced, and as it runs in PyTorch, where it is `torch.batch_norm`."""

import copy

import pytest
import torch
from torch import nn

import spotweld
from spotweld._fuse.primitives import norm
from support.comparison import EXACT, Net, assert_one_plan, assert_same_step, check, check_mixed, randn, step
from support.modules import disturb

OPTIONS = [{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}]
fused_or_not = pytest.mark.parametrize("fused", [False, True], ids=["pytorch", "fused"])


def caller(layer, fused, single=False):
    model = Net(lambda m, x: norm.batch_norm(m.layer, x, allow_single=single).relu(), layer=layer)
    return spotweld.fuse(model) if fused else model


@fused_or_not
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_it_is_pytorchs_norm(options, fused):
    layer = disturb(nn.BatchNorm2d(5, **options).double())
    plain = Net(lambda m, x: m.layer(x).relu(), layer=copy.deepcopy(layer))
    model = caller(layer, fused)
    for training in (True, True, False):
        assert_one_plan(model.train(training), randn(3, 5, 4, 2))
        assert_same_step(model, plain.train(training), randn(3, 5, 4, 2))
    assert_same_step(model.train(), plain.train(), randn(0, 5, 4, 2))


@fused_or_not
def test_one_value_per_channel(fused):
    layer, x = disturb(nn.BatchNorm2d(5).double()), randn(1, 5, 1, 1)
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        caller(layer, fused)(x)
    torch.testing.assert_close(layer.state_dict(), before, **EXACT)

    result = step(caller(layer, fused, single=True), x)
    torch.testing.assert_close(result["outputs"][0].flatten(), layer.bias.relu(), **EXACT)
    torch.testing.assert_close(result["grads"]["input 0"], torch.zeros_like(x), **EXACT)
    torch.testing.assert_close(layer.running_mean, 0.9 * before["running_mean"] + 0.1 * x.flatten(), **EXACT)
    torch.testing.assert_close(layer.running_var, 0.9 * before["running_var"], **EXACT)


@fused_or_not
def test_running_statistics_need_no_eps(fused):
    layer, x = disturb(nn.BatchNorm2d(5, eps=0).double()), randn(2, 5, 3, 3)
    model = caller(layer, fused).eval()
    assert_one_plan(model, x)
    want = (x.movedim(1, -1) - layer.running_mean) / layer.running_var.sqrt() * layer.weight + layer.bias
    torch.testing.assert_close(model(x), want.movedim(-1, 1).relu(), **EXACT)
    with pytest.raises(ValueError, match="eps must be positive"):
        model.train()(x)


@fused_or_not
def test_wrong_channels_change_nothing(fused):
    layer = nn.BatchNorm2d(5).double()
    with pytest.raises(RuntimeError, match=r"has 4 channels .* weight has shape \(5,\)"):
        caller(layer, fused)(randn(2, 4, 3, 3))
    assert layer.num_batches_tracked == 0


def torch_batch_norm(names, training, eps=0.2):
    """Its operands come in another order than those of `functional.batch_norm`."""

    def forward(m, x):
        state = [getattr(m.layer, name) if name in names else None for name in norm.STATE[:4]]
        return torch.batch_norm(x, *state, training, 0.3, eps, False)

    return Net(forward, layer=nn.BatchNorm2d(5))


@pytest.mark.parametrize(
    ("names", "training"),
    [(norm.STATE, True), (norm.STATE, False), (("weight",), True), (norm.STATE[1:], False)],
    ids=["train", "eval", "no statistics", "no gain"],
)
def test_torch_batch_norm(names, training):
    check(torch_batch_norm(names, training), randn(3, 5, 4, 2))


@pytest.mark.parametrize(("shape", "eps"), [((1, 5), 0.2), ((3, 5), 0.0)], ids=["one value per channel", "no eps"])
def test_what_only_torch_batch_norm_accepts_stays_in_pytorch(shape, eps):
    assert check_mixed(torch_batch_norm(norm.STATE, True, eps), randn(*shape)) == ([], ["batch_norm"])
