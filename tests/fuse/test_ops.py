import pytest
import torch
from torch import nn
from torch.nn import functional
from torchvision.ops import FrozenBatchNorm2d

from support.comparison import Net, block, check, check_mixed, randn


def after_conv(*layers):
    return nn.Sequential(nn.Conv2d(3, 4, 1), *layers)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 1},
        {"kernel_size": 1, "stride": 2, "bias": False},
        {"kernel_size": 3, "padding": 1},
        {"kernel_size": 3, "stride": 2, "padding": 1},
        {"kernel_size": 7, "stride": 2, "padding": 3},
        {"kernel_size": (1, 5), "stride": (3, 1), "padding": (0, 4)},
        {"kernel_size": 3, "dilation": (2, 3), "stride": 2, "padding": 2},
        {"kernel_size": (2, 4), "padding": "same", "dilation": (1, 3)},
        {"kernel_size": 2, "stride": 3, "padding": "valid"},
        {"kernel_size": 1, "padding": 2},
        {"kernel_size": (11, 9)},
    ],
    ids=str,
)
@pytest.mark.parametrize("channels", [(1, 7), (3, 35), (8, 1)], ids=str)
def test_conv(options, channels):
    check(nn.Conv2d(*channels, **options), randn(2, channels[0], 11, 9))


def test_zero_padding():
    check(nn.Sequential(nn.ZeroPad2d((0, 1, 2, 1)), nn.Conv2d(3, 4, 3, stride=2)), randn(2, 3, 8, 7))
    check(Net(lambda m, x: functional.pad(m.conv(x), (1, 2)), conv=after_conv()), randn(2, 3, 4, 5))


@pytest.mark.parametrize("shape", [(5,), (3, 5), (2, 3, 5), (2, 3, 4, 5), (70_000, 5)], ids=str)
def test_linear(shape):
    check(nn.Sequential(nn.Linear(5, 66), nn.ReLU(), nn.Identity(), nn.Linear(66, 1, bias=False)), randn(*shape))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "options",
    [{}, {"momentum": None}, {"momentum": 0.7, "eps": 0.1}, {"affine": False}, {"track_running_stats": False}],
    ids=str,
)
@pytest.mark.parametrize("shape", [(6, 3), (2, 3, 5), (2, 3, 4, 5)], ids=str)
def test_batch_norm_called_twice(shape, options, training):
    norm = (nn.BatchNorm2d if len(shape) == 4 else nn.BatchNorm1d)(3, **options)
    check(nn.Sequential(norm, nn.ReLU(), norm).train(training), randn(*shape))


def test_statistics_that_are_no_longer_tracked():
    norm = nn.BatchNorm2d(3)
    norm.track_running_stats = False
    check(norm, randn(2, 3, 4, 5))


def test_functional_batch_norm():
    def forward(m, x):
        y = functional.batch_norm(x, m.norm.running_mean, m.norm.running_var, None, m.norm.bias, True, 0.3)
        return functional.batch_norm(y, m.norm.running_mean, m.norm.running_var, m.norm.weight)

    assert check_mixed(Net(forward, norm=nn.BatchNorm2d(3)), randn(2, 3, 4, 5)) == (["batch_norm"] * 2, [])


def test_frozen_batch_norm():
    check(after_conv(FrozenBatchNorm2d(4, eps=0.01), nn.ReLU()), randn(2, 3, 4, 5))


@pytest.mark.parametrize(
    "function",
    [
        lambda y, x: torch.relu(y + x),
        lambda y, x: torch.add(x, other=y).relu(),
        lambda y, x: y.add_(x).relu_(),
        lambda y, x: torch.relu_(y.add(y)),
        lambda y, x: functional.relu(y, inplace=True) + y,
        lambda y, x: y + functional.adaptive_avg_pool2d(x, 1),
        lambda y, x: y.mean((2, 3)),
        lambda y, x: torch.mean(y, dim=[-2, -1], keepdim=True),
        lambda y, x: torch.flatten(y, 1),
        lambda y, x: y.flatten(-2),
        lambda y, x: y.view(y.size(0), -1),
        lambda y, x: y.reshape((len(x), 2, -1)),
        lambda y, x: functional.dropout(y, 0.5, training=False).relu(),
    ],
)
def test_functions_and_methods(function):
    check(Net(lambda m, x: m.tail(m.block(x), x), block=block(), tail=function), randn(2, 4, 5, 3))


@pytest.mark.parametrize(
    "pool",
    [
        nn.MaxPool2d(2),
        nn.MaxPool2d(3, 2, 1),
        nn.MaxPool2d(3, 2, ceil_mode=True),
        nn.MaxPool2d(2, 3, 1, ceil_mode=True),
        nn.MaxPool2d((2, 3), 1, dilation=2),
        nn.AvgPool2d(2),
        nn.AvgPool2d(3, 2, 1),
        nn.AvgPool2d(3, 2, 1, count_include_pad=False),
        nn.AvgPool2d(3, 2, 1, ceil_mode=True),
        nn.AvgPool2d(4, 3, ceil_mode=True, count_include_pad=False),
        nn.AvgPool2d((8, 9)),
        nn.AdaptiveAvgPool2d(1),
        nn.AdaptiveAvgPool2d((2, 3)),
        nn.AdaptiveAvgPool2d((None, 1)),
    ],
    ids=str,
)
def test_pooling(pool):
    check(after_conv(nn.ReLU(), pool), randn(2, 3, 8, 9))


@pytest.mark.parametrize(
    ("layer", "op"),
    [
        (nn.Conv2d(4, 4, 3, groups=2), "conv2d"),
        (nn.Threshold(0.1, 2, inplace=True), "_threshold"),
        (nn.AlphaDropout(0.5), "alpha_dropout"),
        (nn.Upsample(scale_factor=2, mode="bicubic"), "interpolate"),
        (nn.ConstantPad2d(1, 2.0), "pad"),
        (nn.AvgPool2d(2, divisor_override=3), "avg_pool2d"),
        (Net(lambda _, x: torch.add(x, x, alpha=2)), "add"),
        (Net(lambda _, x: x + True), "add"),
        (Net(lambda _, x: x[:, :, [0, 2, 3]]), "__getitem__"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_ops_run_in_pytorch_between_plans(layer, op):
    plans, unfused = check_mixed(after_conv(nn.ReLU(), nn.Conv2d(4, 4, 1), layer, block()), randn(2, 3, 6, 7))
    assert plans == ["conv2d relu conv2d", "conv2d BatchNorm2d relu conv2d BatchNorm2d"]
    assert unfused == [op]


def test_nan_and_infinity_go_where_pytorch_sends_them():
    x = randn(2, 3, 6, 6, grad=False)
    x[0, 0, 0, 0], x[1, 1, 2, 2], x[1, 2, 5, 5] = torch.nan, torch.inf, -torch.inf
    check(nn.Sequential(nn.ReLU(), nn.MaxPool2d(2)), x.requires_grad_())
