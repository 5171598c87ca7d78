"""Hard inputs for Apex's layers with ReLUs, in fp16. On small integers no rounding flips one, so all is exact.

The smooth layers are in `tests/fuse/test_hard_inputs_in_half.py`.
"""

import copy

import pytest
import torch
from torch import nn

import spotweld
from spotweld.apex.contrib.bottleneck import Bottleneck
from spotweld.apex.contrib.conv_bias_relu import ConvBiasReLU
from spotweld.apex.mlp import MLP
from support.modules import is_fused


class Convolution(nn.Conv2d):
    def forward(self, x):
        if x.dtype == torch.float64:  # `unfuse` cannot reach into a function.
            return super().forward(x).relu()
        return ConvBiasReLU(x, self.weight, self.bias.view(1, -1, 1, 1), 1, 2)


# Each takes (N, H, W, C).
LAYERS = {
    "MLP": lambda channels: MLP([channels, 16, channels]),
    "Bottleneck": lambda channels: Bottleneck(channels, 16, 64, 2, explicit_nhwc=True),
    "ConvBiasReLU": lambda channels: Convolution(channels, 24, 3, 2, 1),
}
every = pytest.mark.parametrize("name", LAYERS)


def integers(*shape):
    return torch.randint(-1, 2, shape).half()


def twins(name, channels, device):
    """The layer, and a plain copy in fp64. Few weights are not zero, which keeps the sums small."""
    layer = LAYERS[name](channels)
    for key, tensor in layer.state_dict().items():
        if tensor.dim() > 1:
            tensor.copy_(integers(*tensor.shape) * (torch.rand(tensor.shape) < 6 / tensor[0].numel()))
        elif "bias" in key:
            tensor.copy_(integers(*tensor.shape))
    exact = spotweld.unfuse(copy.deepcopy(layer)).double()
    return layer.to(device, torch.float16), exact


def check(name, device, batch=3, channels=16, layout=torch.clone, summed=False):
    """`layout` arranges the input and the gradient."""
    layer, exact = twins(name, channels, device)
    x = integers(batch, 7, 5, channels)
    x = x.permute(0, 3, 1, 2) if name == "ConvBiasReLU" else x
    ours, theirs = layout(x.to(device)).requires_grad_(), x.double().requires_grad_()
    got, want = layer(ours), exact(theirs)
    assert (is_fused(got) and want.any()) or batch == 0
    gradient = integers(*want.shape).to(device)
    gradient = gradient.new_ones(()).expand_as(got) if summed else layout(torch.empty_like(got).copy_(gradient))
    got = [got, *torch.autograd.grad(got, [ours, *layer.parameters()], gradient)]
    want = [want, *torch.autograd.grad(want, [theirs, *exact.parameters()], gradient.cpu().double())]
    torch.testing.assert_close(got, [tensor.half() for tensor in want], rtol=0, atol=0, check_device=False)


@every
@pytest.mark.parametrize(("batch", "channels"), [(3, 1), (3, 3), (3, 7), (3, 35), (1, 16), (0, 16)])
def test_channels_and_batches(device, name, batch, channels):
    check(name, device, batch, channels)


LAYOUTS = {
    "transpose": lambda x: x.transpose(1, 3).contiguous().transpose(1, 3),
    "slice": lambda x: x.repeat_interleave(2, 2)[:, :, ::2],
    "misaligned": lambda x: x.new_empty(x.numel() + 1).as_strided(x.shape, x.stride(), 1).copy_(x),
}


@every
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=list(LAYOUTS))
def test_an_input_and_a_gradient_in_any_layout(device, name, layout):
    check(name, device, layout=layout)


@every
def test_the_gradient_of_a_sum(device, name):
    check(name, device, summed=True)


def test_a_variance_of_zero_is_finite_only_with_an_eps(device):
    layer, exact = twins("Bottleneck", 16, device)
    x = integers(3, 7, 5, 16)
    for block in (layer, exact):
        block.bn3.running_var[::2] = 0
    y = layer(x.to(device))
    assert is_fused(y) and y[..., 1::2].isfinite().all()
    assert torch.equal(y.isfinite().cpu(), exact(x.double()).isfinite()) and not y.isfinite().all()

    for block in (layer, exact):
        block.bn3.running_var[1::2] = 0.75
        block.bn3.eps = 0.25
    torch.testing.assert_close(layer(x.to(device)).cpu(), exact(x.double()).half(), rtol=0, atol=0)
