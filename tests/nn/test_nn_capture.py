"""Every layer, Apex's included, in a CUDA graph."""

import copy

import pytest
import torch

from spotweld.apex.contrib.bottleneck import Bottleneck as ApexBottleneck
from spotweld.apex.contrib.conv_bias_relu import ConvBiasReLU, ConvFrozenScaleBiasReLU
from spotweld.apex.contrib.cudnn_gbn import GroupBatchNorm2d
from spotweld.apex.contrib.groupbn import BatchNorm2d_NHWC
from spotweld.apex.fused_dense import FusedDense, FusedDenseGeluDense
from spotweld.apex.mlp import MLP as ApexMLP
from spotweld.nn import MLP, BatchNorm2d, Bottleneck
from support.modules import Call, capture, disturb, image, is_fused


def convolution(function, *extras):
    return Call(lambda *args: function(*args, 1, 2)), image(3, 16, 11, 13), image(24, 16, 3, 3), *extras


# Each gives a layer and its inputs.
CASES = {
    "BatchNorm2d": lambda: (BatchNorm2d(16, activation="relu"), torch.randn(4, 16, 8, 16)),
    "MLP": lambda: (MLP([16, 64, 16]), torch.randn(4, 16, 8, 16)),
    "Bottleneck": lambda: (Bottleneck(32, 16, 64, 2), image(4, 32, 13, 11)),
    "frozen Bottleneck": lambda: (Bottleneck(64, 16, 64, frozen_norm=True), image(4, 64, 13, 11)),
    "apex.MLP": lambda: (ApexMLP([48, 128, 64, 8]), torch.randn(200, 48)),
    "apex.FusedDense": lambda: (FusedDense(64, 96), torch.randn(3, 50, 64)),
    "apex.FusedDenseGeluDense": lambda: (FusedDenseGeluDense(64, 128, 32), torch.randn(150, 64)),
    "apex.BatchNorm2d_NHWC": lambda: (BatchNorm2d_NHWC(16, True), torch.randn(4, 7, 9, 16), torch.randn(4, 7, 9, 16)),
    "apex.GroupBatchNorm2d": lambda: (GroupBatchNorm2d(16, 1, momentum=None), image(4, 16, 7, 9)),
    "apex.Bottleneck": lambda: (ApexBottleneck(32, 16, 64, 2, explicit_nhwc=True), torch.randn(4, 13, 11, 32)),
    "apex.ConvBiasReLU": lambda: convolution(ConvBiasReLU, torch.randn(1, 24, 1, 1)),
    "apex.ConvFrozenScaleBiasReLU": lambda: convolution(
        ConvFrozenScaleBiasReLU, torch.randn(1, 24, 1, 1), torch.randn(1, 24, 1, 1)
    ),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_a_replay_follows_new_data_and_new_weights(name, any_speed):
    eager, *inputs = (item.to("cuda", torch.bfloat16) for item in CASES[name]())
    captured = copy.deepcopy(disturb(eager))

    def run(layer):
        leaves = [x.detach().requires_grad_() for x in inputs]
        y = layer(*leaves)
        assert is_fused(y)
        grads = torch.autograd.grad(y, [*leaves, *layer.parameters()], y.detach(), allow_unused=True)
        return y.detach(), grads, layer.state_dict()

    graph, got = capture(run, eager, captured)
    for _ in range(2):
        for x in inputs:
            x.normal_()
        for tensor in (*eager.state_dict().values(), *captured.state_dict().values()):
            if tensor.is_floating_point():
                tensor.mul_(0.9)
        graph.replay()
        torch.testing.assert_close(got, run(eager), rtol=0, atol=0)
