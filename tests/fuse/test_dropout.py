"""Dropout and drop-path: with one seed, a fused model draws what the plain one draws."""

import copy

import pytest
import torch
from timm.layers import DropPath
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torchvision.ops import StochasticDepth

import spotweld
from spotweld._fuse.primitives.dropout import Draw
from support.comparison import EXACT, Net, assert_one_plan, assert_same_step, block, randn, step, twins
from support.modules import capture

pytestmark = pytest.mark.usefixtures("any_speed")

DROPOUTS = [nn.Dropout(0.3), nn.Dropout(0.3, inplace=True), nn.Dropout2d(0.4), nn.Dropout2d(0.4, inplace=True)]
PATHS = [DropPath(0.4), StochasticDepth(0.4, "row")]


def residual(drop, traces=True):
    """Of norms, which a GPU fuses in fp64 too."""

    def forward(m, x):
        if not traces:
            m.noise = torch.rand(1, device=x.device)
        y = m.drop(m.first(x)) + x
        if not traces:  # It draws while the dropout's batch waits.
            m.noise = torch.rand(1, device=x.device)
        return m.last(m.drop(m.second(y).sigmoid() * 2).flatten(1).sin())

    norms = {"first": nn.BatchNorm2d(4), "second": nn.BatchNorm2d(4)}
    return Net(forward, drop=copy.deepcopy(drop), last=nn.Sequential(nn.Dropout(), nn.Tanh()), **norms)


def images(device, memory_format=torch.contiguous_format):
    return randn(6, 4, 3, 5, grad=False).to(device, memory_format=memory_format).requires_grad_()


def generator_after(model, x):
    torch.manual_seed(2)
    model(x)
    return torch.cuda.get_rng_state() if x.is_cuda else torch.get_rng_state()


@pytest.mark.parametrize("traces", [True, False])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("drop", DROPOUTS + PATHS, ids=str)
def test_one_plan_with_pytorchs_noise(device, drop, memory_format, traces):
    (fused, plain), x = twins(residual(drop, traces).to(device)), images(device, memory_format)
    report = spotweld.explain(fused, x)
    assert len(report.plans) == 1 and {item.op for item in report.unfused} <= {"new_empty", "bernoulli_", "div_"}, (
        report
    )
    for _ in range(2):
        assert_same_step(fused, plain, x)
    assert torch.equal(generator_after(fused, x), generator_after(plain, x))
    assert_same_step(fused.eval(), plain.eval(), x)
    assert not torch.equal(fused.train()(x), fused(x))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_any_type_size_layout_and_alignment(device, dtype):
    plain = Net(lambda _, x: functional.dropout(x, 0.3).neg().abs())
    fused, data = spotweld.fuse(copy.deepcopy(plain)), torch.rand(4096, dtype=dtype, device=device) + 1
    views = [data, data[1:], data[2:2050], data[:35], data[::2], data.view(64, 64).t(), data.view(64, 64)[:, 8:24]]
    for x in [*views, data[:64].expand(8, 64)]:
        torch.testing.assert_close(step(fused, x), step(plain, x))
    assert_one_plan(fused, data)


@pytest.mark.parametrize("traces", [True, False])
def test_cudas_way_of_drawing(traces, monkeypatch):
    """The CPU has that op too, though its dropout does not call it."""

    def as_on_cuda(function, x, device, *options, of=Draw.of):
        noise, p, operand = of(function, x, torch.device("cuda"), *options)
        return Draw(noise._replace(device=device), p, operand._replace(device=device))

    monkeypatch.setattr(Draw, "of", as_on_cuda)
    (fused, plain), x = twins(residual(nn.Dropout(0.3), traces)), images("cpu", torch.channels_last)
    assert_one_plan(fused, x)
    assert_same_step(fused, plain, x)
    spotweld.verify(fused, x)


@pytest.mark.parametrize("keeps_base", [False, True])
def test_in_place_on_a_view(device, keeps_base):
    def forward(m, x):
        y = m.norm(x.to(x.dtype))
        flat, y = y.flatten(1), y if keeps_base else None
        return m.drop(flat).tanh(), y

    fused, plain = twins(Net(forward, norm=nn.BatchNorm2d(4), drop=DROPOUTS[1]).to(device))
    assert_same_step(fused, plain, images(device))
    if not keeps_base:
        assert_one_plan(fused, images(device))


def test_a_dropout_whose_result_is_not_used_still_draws(device):
    model = Net(lambda m, x: (m.drop(y := m.norm(x)), m.drop(y))[1], norm=nn.BatchNorm2d(4), drop=nn.Dropout())
    assert_same_step(*twins(model.to(device)), images(device))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("drop", [DROPOUTS[0], PATHS[0]], ids=str)
def test_checkpointing(device, drop, reentrant):
    found = []
    for model in twins(residual(drop).to(device)):
        torch.manual_seed(1)
        checkpoint(model, x := images(device), use_reentrant=reentrant).square().sum().backward()
        found.append([x.grad, *(p.grad for p in model.parameters())])
    torch.testing.assert_close(*found, **EXACT)


@pytest.mark.parametrize("traces", [True, False])
@pytest.mark.parametrize("drop", [*DROPOUTS[:2], PATHS[0]], ids=str)
def test_second_derivatives_draw_nothing(device, drop, traces):
    found = []
    for model in twins(residual(drop, traces).to(device)):
        torch.manual_seed(1)
        (slope,) = torch.autograd.grad(model(x := images(device)).sum(), x, create_graph=True)
        found.append(
            [*torch.autograd.grad(slope.square().sum(), [x, model.first.weight]), torch.rand(3, device=device)]
        )
    torch.testing.assert_close(*found, **EXACT)


@pytest.mark.parametrize("drop", DROPOUTS + PATHS, ids=str)
def test_verify(device, drop):
    spotweld.verify(residual(drop).to(device), images(device).float())


@pytest.mark.parametrize("drop", [DROPOUTS[0], DROPOUTS[3], *PATHS], ids=str)
def test_under_torch_compile(drop, plans):
    torch.compiler.reset()
    fused, plain = twins(Net(lambda m, x: m.second(m.drop(m.first(x)) + x), first=block(), second=block(), drop=drop))
    fused.compile(backend="aot_eager", fullgraph=True)
    assert_same_step(fused, plain, images("cpu"))
    assert len(plans) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("drop", [DROPOUTS[0], DROPOUTS[2], PATHS[0]], ids=str)
def test_each_replay_of_a_cuda_graph_draws_anew(drop):
    (fused, plain), x = twins(residual(drop).cuda()), images("cuda").detach()
    with torch.no_grad():
        graph, got = capture(lambda model: model(x), plain, fused)
        for seed in range(2):
            torch.manual_seed(seed)
            graph.replay()
            torch.manual_seed(seed)
            torch.testing.assert_close(got, plain(x), **EXACT)
