"""`verify` passes what only rounds differently, and finds faults that these tests plant."""

import copy

import pytest
import torch
from torch import nn

import spotweld
from spotweld._fuse.node import FusedNode
from spotweld._fuse.tracing.sandbox import Sandbox
from support.comparison import Net, block
from support.modules import disturb

X = (4, 4, 8, 8)
TYPES = [None, torch.bfloat16, torch.float16]


def model():
    return disturb(nn.Sequential(block(), nn.AlphaDropout(), nn.Sequential(block(), nn.ReLU())))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("dtype", TYPES)
def test_rounding_passes_and_nothing_changes(dtype, training):
    subject, x = spotweld.fuse(model().train(training)), torch.randn(X, requires_grad=True)
    before = copy.deepcopy((subject.state_dict(), x, torch.get_rng_state()))
    with torch.autocast("cpu", dtype, dtype is not None):
        spotweld.verify(subject, x)
    torch.testing.assert_close((subject.state_dict(), x, torch.get_rng_state()), before, rtol=0, atol=0)
    assert x.grad is None and all(weight.grad is None for weight in subject.parameters())


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_a_deep_network_passes(dtype):
    layers = [Net(lambda m, x: (m.block(x) + x).relu(), block=block()) for _ in range(16)]
    with torch.autocast("cpu", dtype, dtype is not None):
        spotweld.verify(nn.Sequential(*layers, nn.MaxPool2d(2)), torch.randn(X))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_slices_nan_and_in_place_ops_pass(mode):
    subject = Net(lambda m, x: {"y": m.second(m.first(x.relu_())[:, :, ::2])}, first=block(), second=block()).eval()
    with mode():
        x = torch.randn(X)
        x[0, 0, 0, 0] = torch.nan
        spotweld.verify(subject, x)
    assert x.nan_to_num().min() < 0


@pytest.mark.gpu
def test_rounding_passes_on_a_gpu():
    subject = disturb(nn.Sequential(nn.Conv2d(16, 16, 3, bias=False), nn.BatchNorm2d(16), nn.ReLU(), nn.Dropout()))
    with torch.autocast("cuda", torch.bfloat16):
        spotweld.verify(subject.cuda(), torch.randn(8, 16, 8, 8, device="cuda"))


def plant(monkeypatch, fault):
    """Spoils the plan that ends in a ReLU, which is the model's second."""
    call = FusedNode.__call__

    def spoiled(self, inputs, pointers):
        (y,) = call(self, inputs, pointers)
        return [fault(y, inputs) if y.min() >= 0 else y]

    monkeypatch.setattr(FusedNode, "__call__", spoiled)


def one_pixel(value):
    def fault(y, inputs):
        y = y.clone()
        y[-1, -1, -1, -1] += value
        return y

    return fault


def doubled_input_gradient(y, inputs):
    if inputs[0].is_leaf:
        inputs[0].register_hook(lambda grad: 2 * grad)
    return y


def counted_twice(y, inputs):
    next(x for x in inputs if x.dtype == torch.int64).add_(1)
    return y


@pytest.mark.parametrize("dtype", TYPES[:2])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (one_pixel(1), r"the result of relu in 2\.1 is off by"),
        (one_pixel(torch.nan), r"the result of relu in 2\.1 is off by inf"),
        (lambda y, _: y.double(), r"the result of relu in 2\.1 is torch\.float64"),
        (counted_twice, r"2\.0\.1\.num_batches_tracked is off by 1 "),
        (lambda y, _: 2 * y - y.detach(), r"the gradient of 2\.0\.4\.(bias|weight) is off by"),
        (lambda y, _: y.detach(), r"the gradient of 2\.0\.4\.(bias|weight) is missing"),
        (doubled_input_gradient, "the gradient of an input is off by"),
    ],
    ids=["pixel", "nan", "type", "buffer", "gradient", "no gradient", "input gradient"],
)
def test_a_fault_is_named(monkeypatch, fault, message, dtype):
    plant(monkeypatch, fault)
    where = r"verify: \(model\) \(plan 2, from 2\.0\.0 to 2\.1\) differs from PyTorch: "
    with torch.autocast("cpu", dtype, dtype is not None), pytest.raises(spotweld.Error, match=where + message):
        spotweld.verify(model(), torch.randn(X))


def test_a_gradient_that_is_off_only_once_passes(monkeypatch):
    scales = [2]

    def once(y, _):
        scale = scales.pop() if scales else 1
        return scale * y - (scale - 1) * y.detach()

    plant(monkeypatch, once)
    spotweld.verify(model(), torch.randn(X))
    assert not scales


def test_a_forward_that_a_trace_gets_wrong_is_named(monkeypatch):
    monkeypatch.setattr(Sandbox, "_isinstance", lambda *_: False)
    inner = Net(lambda m, x: m.block(x) * (2 if isinstance(x, torch.Tensor) else 3), block=block())
    with pytest.raises(spotweld.Error, match=r"verify: \(model\) differs from PyTorch: its forward depends on"):
        spotweld.verify(inner, torch.randn(X))


def test_nothing_to_compare_is_a_warning():
    with pytest.warns(UserWarning, match="nothing was compared"):
        spotweld.verify(nn.Softmax(1), torch.randn(X))
