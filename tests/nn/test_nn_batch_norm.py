import inspect

import pytest
import torch
from torch import nn
from torch.nn import functional

import spotweld
from spotweld.nn import BatchNorm2d
from support.modules import assert_matches, disturb, image, precisions

ACTIVATIONS = {
    None: nn.Identity(),
    "none": nn.Identity(),
    "relu": nn.ReLU(),
    "sigmoid": nn.Sigmoid(),
    "gelu": nn.GELU(),
    "gelu_tanh": nn.GELU("tanh"),
}


def reference(activation=None, training=True, channels=16, **options):
    plain = nn.BatchNorm2d(channels, **options).train(training)

    def forward(state, x, residual=0):
        return ACTIVATIONS[activation](torch.func.functional_call(plain, state, x, strict=True) + residual)

    return forward


@precisions
@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize(("activation", "count"), [(None, 1), ("relu", 1), ("relu", 2), ("gelu", 2)])
def test_batch_norm(precision, activation, count, training):
    layer = disturb(BatchNorm2d(16, activation=activation)).train(training)
    inputs = [image(4, 16, 7, 9) for _ in range(count)]
    y = assert_matches(layer, reference(activation, training), inputs, precision, wide_state=True)
    assert y.dtype == precision.dtype and y.is_contiguous(memory_format=torch.channels_last)


@precisions
def test_odd_channels_in_nchw_with_a_residual_in_another_layout(precision):
    layer = disturb(BatchNorm2d(7, activation="relu"))
    y = assert_matches(layer, reference("relu", channels=7), [torch.randn(4, 7, 5, 9), image(4, 7, 5, 9)], precision)
    assert y.is_contiguous()


@pytest.mark.parametrize("activation", ["none", "sigmoid", "gelu_tanh"])
def test_other_activations(activation):
    assert_matches(disturb(BatchNorm2d(16, activation=activation)), reference(activation), [image(2, 16, 3, 5)])


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "options",
    [{"momentum": None}, {"momentum": 0.7, "eps": 0.1}, {"affine": False}, {"track_running_stats": False}],
    ids=str,
)
def test_pytorchs_options(options, training):
    layer = disturb(BatchNorm2d(16, **options, activation="relu")).train(training)
    for _ in range(2):
        layer.zero_grad()
        assert_matches(layer, reference("relu", training, **options), [image(2, 16, 3, 5)])


def test_the_input_as_its_own_residual():
    layer, x = BatchNorm2d(3, activation="relu").double(), torch.randn(2, 3, 4, 5).double().requires_grad_()
    got, want = layer(x, residual=x), (functional.batch_norm(x, None, None, training=True) + x).relu()
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(torch.autograd.grad(got.sum(), x), torch.autograd.grad(want.sum(), x))


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ([torch.randn(2, 3, 4)], ValueError, r"4D input .* got shape \(2, 3, 4\)"),
        ([[1.0]], TypeError, "expected a tensor, got list"),
        ([torch.randn(2, 4, 4, 4)], RuntimeError, "4 channels"),
        ([torch.randn(1, 3, 1, 1)], ValueError, "more than 1 value per channel"),
        ([torch.randn(2, 3, 4, 4), torch.randn(2, 3, 1, 1)], ValueError, r"\(2, 3, 4, 4\) .* \(2, 3, 1, 1\)"),
        ([torch.randn(2, 3, 4, 4), torch.empty(2, 3, 4, 4, device="meta")], ValueError, "on cpu, .* on meta"),
        ([torch.randn(2, 3, 4, 4), 1.0], TypeError, "residual to be a tensor"),
    ],
    ids=["rank", "list", "channels", "one value", "residual's shape", "residual's device", "number"],
)
def test_bad_input_changes_no_state(inputs, error, message):
    layer = BatchNorm2d(3, activation="relu")
    with pytest.raises(error, match=message):
        layer(*inputs)
    torch.testing.assert_close(layer.state_dict(), nn.BatchNorm2d(3).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"num_features": 0}, ValueError, "num_features must be positive"),
        ({"eps": 0}, ValueError, "eps must be a positive number"),
        ({"affine": "relu"}, TypeError, "affine must be True or False"),
        ({"activation": "ReLU"}, ValueError, "one of 'none', 'relu', .* got 'ReLU'"),
        ({"activation": nn.ReLU()}, ValueError, r"got ReLU\(\)"),
        ({"process_group": 2}, TypeError, "process_group must be a group"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        BatchNorm2d(**{"num_features": 3, **options})


def test_only_conversion_meets_its_guard():
    layer = BatchNorm2d(8, activation="relu")
    assert not hasattr(layer, "qconfig") and "activation" in dict(inspect.getmembers(layer))
    layer.qconfig = None
    assert layer.qconfig is None


def test_conversion_does_not_drop_an_activation():
    assert type(nn.SyncBatchNorm.convert_sync_batchnorm(BatchNorm2d(8))) is nn.SyncBatchNorm
    with pytest.raises(spotweld.Error, match="would drop its activation"):
        nn.SyncBatchNorm.convert_sync_batchnorm(nn.Sequential(BatchNorm2d(8, activation="relu")))
