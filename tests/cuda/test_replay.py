"""A segment that keeps seeing the same addresses is replayed as a CUDA graph, which must not show."""

import copy
import json

import pytest
import torch
from torch import nn

import spotweld


def step(model, x):
    """One training step on the data in `x`. Returns all that it computed."""
    with torch.autocast("cuda", torch.bfloat16):
        y = model(x)
    gradients = torch.autograd.grad(y, list(model.parameters()), y.detach())
    for parameter in model.parameters():
        parameter.data.mul_(0.9)
    return [tensor.cpu() for tensor in (y.detach(), *gradients, *model.buffers())]


@pytest.mark.gpu
@pytest.mark.parametrize("addresses", [1, 3, 12])
@pytest.mark.parametrize("depth", [1, 4])
def test_repeated_steps_match_first_steps(depth, addresses, tmp_path):
    torch.manual_seed(0)
    layers = [m for _ in range(depth) for m in (nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU())]
    model = reference = spotweld.fuse(nn.Sequential(*layers).cuda())
    batches = torch.randn(24, 4, 16, 9, 9)
    wanted = []
    for batch in batches:
        reference = copy.deepcopy(reference)  # A copy plans afresh, so it launches kernel by kernel.
        wanted.append(step(reference, batch.cuda()))

    inputs = [torch.empty_like(batches[0], device="cuda") for _ in range(addresses)]
    with torch.profiler.profile() as profile:
        for index, batch in enumerate(batches):
            got = step(model, inputs[index % addresses].copy_(batch))
            torch.testing.assert_close(got, wanted[index], rtol=0, atol=0)

    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    launches = [e["args"]["correlation"] for e in events if e.get("cat") == "kernel" and "spotweld" in e["name"]]
    if addresses == 1:
        assert len(set(launches)) < len(launches), "no launch ran more than one kernel"
