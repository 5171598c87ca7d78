"""A segment that keeps seeing the same addresses is replayed as a CUDA graph, which must not show."""

import copy

import pytest
import torch
from torch import nn

import spotweld


def network():
    layers = [m for _ in range(4) for m in (nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU())]
    return nn.Sequential(*layers).cuda().to(memory_format=torch.channels_last)


def step(model, x):
    model.zero_grad()
    with torch.autocast("cuda", torch.bfloat16):
        y = model(x)
    y.backward(y.detach())
    return [tensor.cpu() for tensor in (y.detach(), *(p.grad for p in model.parameters()), *model.buffers())]


@pytest.mark.gpu
@pytest.mark.parametrize("addresses", [1, 3, 12])
def test_repeated_steps_match_first_steps(addresses):
    torch.manual_seed(0)
    model = spotweld.fuse(network())
    inputs = [torch.empty(4, 16, 9, 9, device="cuda") for _ in range(addresses)]
    with torch.profiler.profile() as profile:
        for index in range(16):
            x = inputs[index % addresses].normal_()
            fresh = copy.deepcopy(model)  # Has no plan yet, so it launches kernel by kernel.
            want = step(fresh, x)
            del fresh
            torch.testing.assert_close(step(model, x), want, rtol=0, atol=0)
            for parameter in model.parameters():
                parameter.data.mul_(0.9)
    if addresses == 1:
        assert any("GraphLaunch" in event.key for event in profile.key_averages())
