"""`conv_bias_relu` and `bottleneck`."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import prune

from spotweld.apex.contrib.bottleneck import Bottleneck, HaloExchangerNoComm, SpatialBottleneck
from spotweld.apex.contrib.bottleneck.bottleneck import FrozenBatchNorm2d, bottleneck_function, conv1x1, conv3x3
from spotweld.apex.contrib.conv_bias_relu import ConvBias, ConvBiasMaskReLU, ConvBiasReLU, ConvFrozenScaleBiasReLU
from support.modules import Call, Precision, assert_matches, disturb, image, is_fused, precisions

BUFFERS = ("weight", "bias", "running_mean", "running_var")
# The function, the operands that it takes after the weight, and what it does to the convolution.
EPILOGUES = {
    "bias": (ConvBias, "b", lambda y, bias: y + bias),
    "relu": (ConvBiasReLU, "b", lambda y, bias: (y + bias).relu()),
    "mask": (ConvBiasMaskReLU, "bm", lambda y, bias, mask: ((y + bias) * mask).relu()),
    "scale": (ConvFrozenScaleBiasReLU, "bb", lambda y, scale, bias: (y * scale + bias).relu()),
}


def check_convolution(name, x, weight, precision, **options):
    """With a padding of 1 and a stride of 2."""
    function, kinds, epilogue = EPILOGUES[name]
    shape = functional.conv2d(x, weight, stride=2, padding=1).shape
    extras = [torch.randn(1, shape[1], 1, 1) if kind == "b" else image(*shape).round().char() for kind in kinds]

    def reference(_, x, weight, *extras):
        return epilogue(functional.conv2d(x, weight, stride=2, padding=1), *extras)

    layer, frozen = Call(lambda *args: function(*args, 1, 2)), (2, 3) if name == "scale" else ()
    y = assert_matches(layer, reference, [x, weight, *extras], precision, frozen=frozen, **options)
    assert y.dtype == precision.dtype and y.is_contiguous(memory_format=torch.channels_last)


@precisions
@pytest.mark.parametrize("name", EPILOGUES)
def test_conv_bias_relu(precision, name):
    check_convolution(name, image(3, 16, 11, 13), image(24, 16, 3, 3) / 12, precision)


@pytest.mark.parametrize("name", EPILOGUES)
def test_conv_bias_relu_in_nchw_under_autocast(device, name):
    x, weight = torch.randn(3, 8, 9, 7), torch.randn(16, 8, 3, 3) / 8
    check_convolution(name, x, weight, Precision(device, torch.float16), autocast=True)


def test_a_frozen_scale_and_bias_get_no_gradient():
    x, weight, scale, bias = (torch.randn(s, requires_grad=True) for s in [(1, 2, 3, 3)] * 2 + [(1, 1, 1, 1)] * 2)
    y = ConvFrozenScaleBiasReLU(x, weight, scale, bias, 1, 1)
    y.sum().backward()
    assert is_fused(y) and [tensor.grad is None for tensor in (x, weight, scale, bias)] == [False, False, True, True]


@pytest.mark.parametrize(
    ("bias", "padding", "stride", "error", "message"),
    [
        (None, 1, 1, TypeError, "bias must be a tensor"),
        (torch.ones(1, 4, 1, 1), [1, 1], 1, TypeError, "must each be one integer"),
        (torch.ones(1, 4, 1, 1), 1, 0, ValueError, "then a positive stride"),
        (torch.ones(1, 5, 1, 1), 1, 1, RuntimeError, "with 4 elements"),
    ],
)
def test_misuse_of_conv_bias_relu(bias, padding, stride, error, message):
    with pytest.raises(error, match=message):
        ConvBiasReLU(torch.randn(1, 3, 5, 5), torch.randn(4, 3, 3, 3), bias, padding, stride)


def plain_bottleneck(stride, nhwc):
    def forward(state, x):
        def stage(x, conv, norm, **window):
            weight = state[f"{conv}.weight"]
            y = functional.conv2d(x, weight.permute(0, 3, 1, 2) if nhwc else weight, **window)
            gain, bias, mean, variance = (state[f"{norm}.{name}"][:, None, None] for name in BUFFERS)
            return (y - mean) / variance.sqrt() * gain + bias

        x = x.permute(0, 3, 1, 2) if nhwc else x
        y = stage(stage(x, "conv1", "bn1", stride=stride).relu(), "conv2", "bn2", padding=1).relu()
        shortcut = stage(x, "downsample.0", "downsample.1", stride=stride) if "downsample.0.weight" in state else x
        y = (stage(y, "conv3", "bn3") + shortcut).relu()
        return y.permute(0, 2, 3, 1) if nhwc else y

    return forward


@precisions
@pytest.mark.parametrize(("channels", "stride", "nhwc"), [(64, 1, True), (32, 2, True), (32, 1, False)])
def test_bottleneck(precision, channels, stride, nhwc):
    layer = disturb(Bottleneck(channels, 16, 64, stride, use_cudnn=True, explicit_nhwc=nhwc))
    x = torch.randn(4, 13, 11, channels) if nhwc else image(4, channels, 13, 11)
    y = assert_matches(layer, plain_bottleneck(stride, nhwc), [x], precision, hidden_relus=True)
    assert y.dtype == precision.dtype
    assert y.is_contiguous(memory_format=torch.contiguous_format if nhwc else torch.channels_last)


def test_bottleneck_under_autocast(device):
    layer, precision = disturb(Bottleneck(32, 16, 32)), Precision(device, torch.bfloat16)
    x = torch.randn(4, 32, 12, 12)
    y = assert_matches(layer, plain_bottleneck(1, False), [x], precision, autocast=True, hidden_relus=True)
    assert y.dtype == torch.bfloat16


@pytest.mark.parametrize("nhwc", [False, True])
def test_bottleneck_has_apexs_state_and_initial_values(nhwc):
    layer = Bottleneck(6, 4, 8, explicit_nhwc=nhwc)
    torch.manual_seed(0)
    convs = {"downsample.0": conv1x1(6, 8), "conv1": conv1x1(6, 4), "conv2": conv3x3(4, 4), "conv3": conv1x1(4, 8)}
    state = {}
    for name in ("conv1", "conv2", "conv3", "downsample.0"):
        bound = (3 / convs[name].weight[0].numel()) ** 0.5
        weight = convs[name].weight.detach().uniform_(-bound, bound)
        state[f"{name}.weight"] = weight.permute(0, 2, 3, 1) if nhwc else weight
    for norm, size in {"downsample.1": 8, "bn1": 4, "bn2": 4, "bn3": 8}.items():
        state |= {f"{norm}.{name}": torch.full((size,), float(name in ("weight", "running_var"))) for name in BUFFERS}
    torch.testing.assert_close(dict(layer.state_dict()), state)
    layer.load_state_dict(state)

    modules = ["downsample.0", "downsample.1", "conv1", "conv2", "conv3", "bn1", "bn2", "bn3"]
    assert list(layer.state_dict()) == [key for module in modules for key in state if key.startswith(module)]
    parameters = list(layer.parameters())
    assert all(a is b and a.is_contiguous() for a, b in zip(layer.w_conv, parameters[1:] + parameters[:1], strict=True))
    assert Bottleneck(8, 4, 8).downsample is None


@pytest.mark.parametrize("nhwc", [False, True])
def test_kept_scales_and_the_function(nhwc):
    layer, x = disturb(Bottleneck(4, 3, 8, 2, explicit_nhwc=nhwc)).double(), torch.randn(2, 4, 4, 4).double()
    keys, before = list(layer.state_dict()), layer(x)
    assert layer.w_scale is None and layer.w_bias is None
    refill = layer.get_scale_bias_callable()
    addresses = [vector.data_ptr() for vector in layer.w_scale + layer.w_bias]
    disturb(layer)
    torch.testing.assert_close(layer(x), before)
    refill()
    y = assert_matches(layer, plain_bottleneck(2, nhwc), [x])
    assert list(layer.state_dict()) == keys and addresses == [v.data_ptr() for v in layer.w_scale + layer.w_bias]

    called = bottleneck_function(nhwc, 2, layer.w_scale, layer.w_bias, x, *layer.w_conv)
    assert is_fused(called)
    torch.testing.assert_close(called, y)
    with pytest.raises(TypeError, match="got 3, 4 and 4"):
        bottleneck_function(nhwc, 2, layer.w_scale, layer.w_bias, x, *layer.w_conv[:3])


def test_the_frozen_norm_has_no_eps_unless_asked():
    x = torch.ones(1, 2, 1, 1)
    for norm, scales in ((FrozenBatchNorm2d(2), [torch.inf, 0.5]), (FrozenBatchNorm2d(2, eps=12), [12**-0.5, 0.25])):
        norm.running_var.copy_(torch.tensor([0, 4]))
        torch.testing.assert_close(norm.get_scale_bias(True)[0], torch.tensor(scales).view(1, 1, 1, 2))
        scale, bias = norm.get_scale_bias(False)
        torch.testing.assert_close(norm(x), x * scale + bias, equal_nan=True)
    assert not list(norm.parameters())


@pytest.mark.parametrize("options", [{"groups": 2}, {"dilation": 2}, {"norm_func": nn.BatchNorm2d}], ids=str)
def test_what_apexs_bottleneck_refuses(options):
    with pytest.raises(RuntimeError, match=next(iter(options))):
        Bottleneck(8, 4, 8, **options)


@pytest.mark.parametrize("split", [False, True])
def test_a_pruned_weight_stays_current_where_its_module_is_not_called(split):
    place = (2, 0, None, HaloExchangerNoComm([0, 1], 0), 1, False) if split else None
    block = SpatialBottleneck(4, 3, 4, explicit_nhwc=True, spatial_parallel_args=place).double()
    plain, x = copy.deepcopy(block), torch.randn(2, 5, 5, 4, dtype=torch.float64)
    block(x)
    prune.l1_unstructured(block.conv2, "weight", 0.5)
    for _ in range(2):
        block.conv2.weight_orig.data.add_(1)
        plain.conv2.weight.data.copy_(block.conv2.weight_orig * block.conv2.weight_mask)
        torch.testing.assert_close(block(x), plain(x))
