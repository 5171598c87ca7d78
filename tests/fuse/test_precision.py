"""Half precision and autocast, on the CPU and the GPU."""

import copy

import pytest
import torch
from torch import nn
from torchvision.ops import FrozenBatchNorm2d

import spotweld
from support.comparison import Net, assert_one_plan, step
from support.modules import capture, disturb

HALVES = [torch.bfloat16, torch.float16]


def smooth(norm):
    """Without a ReLU or a maximum, rounding cannot flip a choice, so gradients can be compared closely."""
    body = nn.Sequential(
        nn.Conv2d(16, 32, 3, padding=1, bias=False), norm(32), nn.Conv2d(32, 16, 1, bias=False), norm(16)
    )
    head = nn.Sequential(nn.AvgPool2d(2), nn.Flatten(), nn.Linear(256, 10))
    return disturb(Net(lambda m, x: m.head(m.body(x) + x), body=body, head=head))


def assert_rounding_only(got, want, dtype):
    """Every result is within a few roundings of fp64's, relative to the largest one of its kind."""
    for kind in ("outputs", "grads", "buffers"):
        results = [dict(enumerate(r[kind])) if kind == "outputs" else r[kind] for r in (got, want)]
        for name, exact in results[1].items():
            error = (results[0][name].cpu().double() - exact).norm()
            assert error <= 4 * torch.finfo(dtype).eps * max(exact.double().norm(), exact.numel() ** 0.5), (kind, name)


def dtypes(results):
    return [y.dtype for y in (*results["outputs"], *results["grads"].values(), *results["buffers"].values())]


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, FrozenBatchNorm2d])
@pytest.mark.parametrize("autocast", [True, False])
@pytest.mark.parametrize("dtype", HALVES)
def test_half_precision(device, dtype, autocast, norm):
    model = smooth(norm).to(dtype).to(device, torch.float32 if autocast else dtype)
    plain, exact = copy.deepcopy(model), copy.deepcopy(model).to("cpu", torch.float64)
    x = torch.randn(8, 16, 8, 8).to(dtype).to(device, torch.float32 if autocast else dtype).requires_grad_()
    with torch.autocast(device, dtype, autocast):
        assert_one_plan(spotweld.fuse(model), x)
        got, want = step(model, x), step(plain, x)
    assert dtypes(got) == dtypes(want)
    assert_rounding_only(got, step(exact, x.detach().cpu().double().requires_grad_()), dtype)


def test_result_types_follow_autocast(device):
    model = nn.Sequential(nn.Conv2d(8, 8, 1), FrozenBatchNorm2d(8), nn.ReLU()).to(device)
    x = torch.randn(2, 8, 4, 4, device=device)
    for layers in (model[:1], model):
        plain, fused = copy.deepcopy(layers), spotweld.fuse(copy.deepcopy(layers))
        for dtype in (torch.bfloat16, None, torch.float16):
            with torch.autocast(device, dtype, dtype is not None):
                assert fused(x).dtype == plain(x).dtype


@pytest.mark.parametrize(("dtype", "mean"), [(torch.float32, 1e5), (torch.float16, 200)])
def test_a_large_mean(device, dtype, mean):
    norm = spotweld.fuse(nn.BatchNorm2d(8).to(device))
    x = (mean + torch.randn(16, 8, 16, 16, device=device)).to(dtype)
    assert_one_plan(norm, x)
    assert (norm(x).float().std((0, 2, 3)) - 1).abs().max() < 0.01


def test_batches_are_counted_beyond_the_integers_of_fp32(device):
    norm = spotweld.fuse(nn.BatchNorm2d(8).to(device))
    norm.num_batches_tracked.fill_(2**24)
    norm(torch.randn(2, 8, 4, 4, device=device))
    assert norm.num_batches_tracked == 2**24 + 1


@pytest.mark.gpu
def test_fp32_convolutions_stay_in_pytorch_on_a_gpu():
    model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.ReLU()).cuda()
    plain, x = copy.deepcopy(model), torch.randn(4, 8, 9, 9, device="cuda")
    report = spotweld.explain(spotweld.fuse(model), x)
    assert [plan.ops for plan in report.plans] == [("BatchNorm2d", "relu")]
    assert [item.op for item in report.unfused] == ["conv2d"]
    torch.testing.assert_close(model(x), plain(x))


@pytest.mark.gpu
def test_cuda_graph_replay():
    eager = spotweld.fuse(smooth(nn.BatchNorm2d).cuda().bfloat16())
    captured, x = copy.deepcopy(eager), torch.randn(8, 16, 8, 8, device="cuda", dtype=torch.bfloat16)

    def run(model):
        y = model(x)
        return y.detach(), torch.autograd.grad(y.float().square().sum(), list(model.parameters())), model.state_dict()

    graph, got = capture(run, eager, captured)
    for _ in range(2):
        x.normal_()
        graph.replay()
        torch.testing.assert_close(got, run(eager), rtol=0, atol=0)
