"""Sizes, numbers and faults that have broken other fused layers."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import spotweld
from spotweld._fuse.lowering import ops, stretch
from spotweld.apex.mlp import MLP
from spotweld.nn import BatchNorm2d
from support.comparison import EXACT, Net, assert_one_plan, assert_same_step, block, check, randn, step, twins
from support.modules import disturb

X = (4, 4, 5, 5)
GRAM = pytest.mark.parametrize("gram", [False, True], ids=["plain", "gram"])


def bottleneck():
    """Its last convolution widens, so the Gram rewrite can take it."""
    layers = [nn.Conv2d(4, 3, 1), nn.BatchNorm2d(3), nn.ReLU(), nn.Conv2d(3, 12, 1, bias=False), nn.BatchNorm2d(12)]
    return nn.Sequential(*layers)


@pytest.mark.parametrize(("width", "shape"), [(666, (3, 7)), (16_384, (2, 3, 7))])
def test_a_wide_mlp(width, shape):
    check(nn.Sequential(nn.Linear(7, width), nn.ReLU(), nn.Linear(width, 5)), randn(*shape))


@pytest.mark.parametrize("shape", [(1, 4, 3, 3), (65_537, 4, 1, 1)], ids=str)
def test_the_batch(shape):
    check(block(), randn(*shape))


def test_more_axes_than_a_graph_has():
    fused, plain = twins(nn.Sequential(nn.Linear(3, 4), nn.ReLU()))
    assert_same_step(fused, plain, randn(*[2] * 8, 3))


@pytest.mark.parametrize(
    ("device", "dtype", "mean"),
    [
        ("cpu", torch.float32, 1e5),
        ("cpu", torch.float16, 200),
        pytest.param("cuda", torch.float16, 200, marks=pytest.mark.gpu),
    ],
)
def test_a_large_mean_from_a_convolution(device, dtype, mean):
    model = nn.Sequential(nn.Conv2d(8, 8, 1, bias=False), nn.BatchNorm2d(8))
    nn.init.dirac_(model[0].weight)
    x = (mean + torch.randn(16, 8, 16, 16)).to(device, dtype)
    assert_one_plan(spotweld.fuse(model.to(device, dtype)), x)
    assert (model(x).float().std((0, 2, 3)) - 1).abs().max() < 0.01


@GRAM
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "degenerate",
    [
        lambda m: (m[0].weight[0].zero_(), m[3].weight[0].zero_()),
        lambda m: (m[1].weight.zero_(), m[4].weight.zero_()),
        lambda m: (m[1].running_var.zero_(), m[4].running_var[::2].zero_()),
        lambda m: (m[0].weight.copy_(m[0].weight[:1].clone()), m[1].reset_parameters()),
    ],
    ids=["constant channel", "zero gain", "zero variance", "low rank"],
)
def test_degenerate_statistics(degenerate, training, gram):
    fused, plain = twins(bottleneck().train(training), rewrites={"gram": gram})
    with torch.no_grad():
        degenerate(fused), degenerate(plain)
    x = randn(*X)
    torch.testing.assert_close(step(fused, x), step(plain, x), **EXACT)  # NaN would not pass.


def test_sums_beyond_the_range_of_fp16(device):
    model = spotweld.fuse(nn.Sequential(nn.BatchNorm2d(8), nn.AdaptiveAvgPool2d(1))).to(device)
    x = (1000 + 300 * torch.randn(4, 8, 32, 32)).half().to(device)
    model[0].bias.data.fill_(100)
    assert_one_plan(model, x)
    y = model(x)
    y.backward(torch.full_like(y, 30_000))
    assert (y - 100).abs().max() < 0.25
    torch.testing.assert_close(model[0].running_var, (0.9 + 0.1 * x.double().var((0, 2, 3))).float())
    torch.testing.assert_close(model[0].bias.grad.cpu(), torch.full((8,), 120_000.0), rtol=2**-10, atol=0)


@GRAM
def test_a_step_that_overflows_is_skipped_and_leaves_no_trace(device, gram):
    model = spotweld.fuse(disturb(bottleneck()).to(device), rewrites={"gram": gram})
    spared, x, seed = copy.deepcopy(model), torch.randn(X).to(device), torch.randn(4, 12, 5, 5).to(device)

    def train(subject, scale):
        optimizer, scaler = torch.optim.SGD(subject.parameters(), 0.1), torch.amp.GradScaler(device, scale)
        optimizer.zero_grad()
        with torch.autocast(device, torch.float16):
            y = subject(x)
        scaler.scale((y * seed).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        return scaler.get_scale()

    assert train(model, 2.0**20) == 2**19
    assert train(model, 4.0) == train(spared, 4.0) == 4
    torch.testing.assert_close(list(model.parameters()), list(spared.parameters()), rtol=0, atol=0)


@GRAM
def test_nan_in_the_running_statistics_does_not_spoil_training(gram):
    fused, plain = twins(bottleneck(), rewrites={"gram": gram})
    for model in (fused, plain):
        model(torch.full(X, torch.nan, dtype=torch.float64))
    assert fused[1].running_mean.isnan().all()
    assert_same_step(fused, plain, randn(*X))
    assert all(grad.isfinite().all() for grad in step(fused, randn(*X))["grads"].values())


def test_two_runs_give_the_same_bits():
    model, x = spotweld.fuse(disturb(block())), torch.randn(32, 4, 24, 24, requires_grad=True)
    first, second = (step(copy.deepcopy(model), x) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_evaluation_follows_a_fused_optimizer():
    models, x = twins(block()), randn(*X)
    for _ in range(2):
        for model in models:
            model.train()(x).sin().sum().backward()
            torch.optim.SGD(model.parameters(), 0.1, fused=True).step()
        with torch.no_grad():
            torch.testing.assert_close(*(model.eval()(x) for model in models), **EXACT)


def test_a_second_call_leaves_the_first_result_alone():
    model = spotweld.fuse(block())
    y = model(torch.randn(X))
    before = y.detach().clone()
    model(torch.randn(X)).sum().backward()
    assert torch.equal(y, before)


def test_a_wrong_device_changes_no_statistic():
    model = spotweld.fuse(Net(lambda m, x, y: m.block(x + y), block=block()))
    model(torch.randn(X), torch.randn(X))
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match="device"):
        model(torch.randn(X), torch.empty(X, device="meta"))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_an_old_gpu_is_left_to_pytorch_and_named(monkeypatch):
    """The tensors are on the CPU, and only the check of their device is told otherwise."""
    device_of = stretch._device
    monkeypatch.setattr(stretch, "_device", lambda _: device_of(SimpleNamespace(device=torch.device("cuda", 0))))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (7, 5))
    monkeypatch.setattr(ops, "tensor_core_types", ops.tensor_core_types.__wrapped__)  # Without its cache.
    x = randn(*X)
    for model in (nn.BatchNorm2d(4), BatchNorm2d(4)):
        fused, plain = twins(model)
        report = spotweld.explain(fused, x)
        assert not report.plans
        assert {item.reason for item in report.unfused} == {"Spotweld needs sm_80 or later, got sm_75"}
        with pytest.raises(spotweld.Error, match="needs sm_80 or later"):
            spotweld.fuse(copy.deepcopy(fused), strict=True)(x)
        assert_same_step(fused, spotweld.unfuse(plain), x)


def test_a_smaller_batch_after_running_out_of_memory():
    fused, plain = twins(block())
    with pytest.raises(RuntimeError, match="allocate"):
        fused(randn(1, 4, 1, 1).expand(2**23, 4, 2**11, 2**11))  # No address space is that large.
    assert_same_step(fused, plain, randn(*X))


def test_threads_fuse_and_plan_at_once():
    plains, x = [disturb(block().double().eval()) for _ in range(4)], randn(*X)
    together = threading.Barrier(len(plains))

    def work(plain):
        model = copy.deepcopy(plain)
        together.wait(60)
        return spotweld.fuse(model, strict=True)(x)

    with ThreadPoolExecutor(len(plains)) as pool:
        torch.testing.assert_close(list(pool.map(work, plains)), [plain(x) for plain in plains], **EXACT)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_data_loader_forks_after_use():
    fused = nn.Sequential(spotweld.fuse(block()), BatchNorm2d(4), MLP([5, 5]))
    disturb(fused).double().eval().requires_grad_(False)
    plain = spotweld.unfuse(copy.deepcopy(fused))
    x = randn(*X, grad=False)
    fused(x)
    loader = torch.utils.data.DataLoader(
        [x], None, num_workers=1, collate_fn=fused, timeout=60, multiprocessing_context="fork"
    )
    torch.testing.assert_close(list(loader), [plain(x)], **EXACT)
