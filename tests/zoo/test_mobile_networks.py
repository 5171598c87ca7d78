"""timm's networks of depthwise and grouped convolutions, at their real widths, against their unfused selves in fp64."""

import pytest
import torch
from torch import nn

from support.comparison import EXACT, assert_one_plan, randn, step, twins


@pytest.mark.parametrize(
    "name", ["efficientnet_b0", "mobilenetv3_large_100", "convnext_tiny", "regnety_032", "resnext50_32x4d"]
)
def test_one_plan(name):
    fused, plain = twins(pytest.importorskip("timm").create_model(name, num_classes=10))
    for module in plain.modules():
        if isinstance(module, nn.Hardsigmoid):  # PyTorch's gradient has its sixth in fp32.
            module.forward = lambda x: nn.functional.relu6(x + 3) / 6
    x = randn(3, 3, 64, 64)
    assert_one_plan(fused, x)
    torch.testing.assert_close(step(fused, x), step(plain, x), **EXACT)
