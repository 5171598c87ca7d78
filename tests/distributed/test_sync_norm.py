"""A norm over a group of ranks against PyTorch's on the joined batch. A test's ranks run the function above it."""

import copy
import datetime
import functools
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from splitting import EXACT, Residual, Shared, alike, assert_matches_whole, gathers, randn, share, step, total
from torch import distributed, nn
from torch.profiler import ProfilerActivity, profile
from torch.utils.flop_counter import FlopCounterMode
from torchvision.models.resnet import Bottleneck, ResNet

import spotweld
from spotweld import _ranks, _torch
from spotweld._fuse.inspection import tolerance
from support import records
from support.machine_code import local_bytes

pytestmark = pytest.mark.xdist_group("ranks")


def blocks(group, channels=4):
    synchronized = Residual(channels, functools.partial(nn.SyncBatchNorm, process_group=group))
    model, reference = alike(synchronized, Residual(channels, nn.BatchNorm2d))
    return spotweld.fuse(model, rewrites={"gram": True}), reference


def unequal_batches(group, sizes):
    model, reference = blocks(group)
    for _ in range(2):
        with gathers() as lengths:
            assert_matches_whole(model, reference, randn(sum(sizes), 4, 3, 5), group, sizes)
        assert lengths == [3 * 4] * 3 + [2 * 4] * 3
    for buffer in model.buffers() if all(sizes) else ():
        copies = buffer.new_empty(len(sizes), buffer.numel())
        _ranks.all_gather(group, buffer.view(-1), copies.view(-1))
        assert (copies == buffer.view(-1)).all()
    with gathers() as lengths:
        assert_matches_whole(model.eval(), reference.eval(), randn(sum(sizes), 4, 3, 5), group, sizes)
    assert not lengths


@pytest.mark.parametrize("sizes", [(3, 1), (0, 2, 5, 1), (1, 2, 3, 1, 4, 1, 1, 2)], ids=str)
def test_unequal_batches(among, sizes):
    among(len(sizes), unequal_batches, sizes)


def gradient_penalty(group, sizes):
    def slopes(model, x):
        x.requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
        return slope, *torch.autograd.grad(slope.square().sum(), [x, *model.parameters()])

    (model, reference), x = blocks(group), randn(sum(sizes), 4, 3, 5)
    with pytest.raises(spotweld.Error, match=r"spans ranks.*spotweld\.disabled\(\)"):
        slopes(model, torch.ones(2, 4, 3, 5).double().cumsum(3))
    with spotweld.disabled():
        slope, dx, *weights = slopes(model, share(x, sizes, group).clone())
    want = slopes(reference, x)
    torch.testing.assert_close([slope, dx], [share(whole, sizes, group) for whole in want[:2]], **EXACT)
    torch.testing.assert_close([total(weight, group) for weight in weights], list(want[2:]), **EXACT)


@pytest.mark.parametrize("sizes", [(3, 1), (0, 2)], ids=str)
def test_second_derivatives_need_the_plain_model(among, sizes):
    among(2, gradient_penalty, sizes)


def three_ranks():
    group = distributed.new_group([1, 4, 6])
    if distributed.get_rank() in (1, 4, 6):
        assert_matches_whole(*blocks(group), randn(6, 4, 2, 2), group, (1, 3, 2))
    else:
        with pytest.raises(TypeError, match="a process group that holds this rank"):
            blocks(group)[0](randn(2, 4, 2, 2))


def test_a_group_of_three(pool):
    pool.run(three_ranks)


def test_more_ranks_than_a_kernel_writes_out():
    sizes, messages = [1, 2, 0, 3, 1, 1, 2, 1, 1], {}
    meeting = threading.Barrier(len(sizes), timeout=60)

    def all_gather(gathered, message, group, _async_op):
        messages[group.rank()] = message
        meeting.wait()
        torch.cat([messages[rank] for rank in range(group.size())], out=gathered)
        meeting.wait()

    def run(rank):
        group = distributed.ProcessGroup(rank, len(sizes))
        model = spotweld.fuse(Shared(3, group).double())
        return step(model, share(x, sizes, group), share(seed, sizes, group))

    x, seed = randn(sum(sizes), 3, 2, 2), randn(sum(sizes), 3, 2, 2)
    with mock.patch.object(_ranks, "_all_gather", all_gather), ThreadPoolExecutor(9) as threads:
        ys, dxs, _, buffers = zip(*threads.map(run, range(len(sizes))), strict=True)
    y, dx, _, want = step(nn.BatchNorm2d(3).double(), x, seed)
    torch.testing.assert_close((torch.cat(ys), torch.cat(dxs), buffers[0]), (y, dx, want), **EXACT)


def test_its_gpu_kernels_compile_without_spills():
    graph = records.Graph()
    x, seed = (graph.input(name, (4, 8, 8, 64), "bfloat16") for name in ("x", "seed"))
    y = records.norm("sync_norm", x, None, None, eps=1e-5, ranks=8, tag=0, average_gradients=False)
    graph.output("y", y)
    graph.output("dx", records.gradient(x, [y], [seed]), 1)
    executable = graph.compile("sm_90")
    assert [step["segment"] for step in executable.steps() if step["ops"] == ["all_gather"]] == [0, 1]
    assert set(local_bytes(executable).values()) == {0}


def one_plan(group):
    model, _ = blocks(group)
    x = randn(2, 4, 3, 3).requires_grad_()
    report = spotweld.explain(model, x)
    assert len(report.plans) == 1 and not report.unfused, report
    kernels = report.plans[0].kernels
    assert all("conv" in kernel.ops for kernel in kernels if "moments" in kernel.ops), report
    order = [kernel.modules for kernel in kernels if kernel.ops == ("all_gather",)]
    assert order == [("bn1",), ("bn2",), ("bn3",), ("bn3",), ("bn2",), ("bn1",)]
    with profile(activities=[ProfilerActivity.CPU]) as trace:
        model(x).sum().backward()
    assert len([event for event in trace.events() if event.name.startswith("c10d::")]) == 6


def test_one_plan_with_one_collective_for_each_norm_and_direction(among):
    among(2, one_plan)


def verified(group):
    model, x = blocks(group)[0], randn(2 + group.rank(), 4, 3, 3).requires_grad_()
    doubts = ["a ReLU rounded the other way"] * group.rank()
    real = tolerance.wrong_gradient
    with (
        mock.patch.object(tolerance, "wrong_gradient", lambda *args: doubts.pop() if doubts else real(*args)),
        gathers() as lengths,
    ):
        spotweld.verify(model, x)
    assert not doubts
    return lengths


def test_verify_keeps_in_step_with_a_rank_that_tries_again(among):
    first, second = among(2, verified)
    assert first and first == second


def resnet(group):
    model = nn.SyncBatchNorm.convert_sync_batchnorm(ResNet(Bottleneck, [1, 1, 1, 1], 10, width_per_group=4), group)
    report = spotweld.explain(model, torch.randn(1 + group.rank(), 3, 16, 16))
    assert len(report.plans) == 1 and not report.unfused, report
    return [(kernel.backward, *kernel.modules) for kernel in report.plans[0].kernels if kernel.ops == ("all_gather",)]


def test_a_resnet_is_one_plan_with_one_order_of_collectives(among):
    first, second = among(2, resnet)
    forward = [name for backward, name in first if not backward]
    assert first == second == [(False, name) for name in forward] + [(True, name) for name in reversed(forward)]
    assert len(set(forward)) == 17


def odd_one_out(group, how):
    model, reference = blocks(group)
    if group.rank() == 1 and how == "hook":
        model.bn2.register_forward_hook(lambda *_: None)
    with FlopCounterMode(display=False) if group.rank() == 1 and how == "mode" else torch.enable_grad():
        y = model(share(x := randn(5, 4, 3, 3), (2, 3), group))
    torch.testing.assert_close(y, share(reference(x), (2, 3), group), **EXACT)
    assert_matches_whole(model, reference, x, group, (2, 3))


@pytest.mark.parametrize("how", ["hook", "mode"])
def test_a_rank_that_falls_back_to_pytorch(among, how):
    among(2, odd_one_out, how)


def with_options(group, options, shape):
    plain = {2: nn.BatchNorm1d, 4: nn.BatchNorm2d, 5: nn.BatchNorm3d}[len(shape)]
    model, reference = alike(nn.SyncBatchNorm(3, process_group=group, **options), plain(3, **options))
    spotweld.fuse(model)
    assert not spotweld.explain(model, randn(*shape)).unfused
    for sizes in ((1, 1), (2, 0), (0, 2)):
        assert_matches_whole(model, reference, randn(*shape), group, sizes)


@pytest.mark.parametrize(
    ("options", "shape"),
    [
        ({"momentum": None}, (2, 3)),
        ({"affine": False}, (2, 3, 2, 2, 2)),
        ({"track_running_stats": False}, (2, 3, 1, 2)),
    ],
    ids=str,
)
def test_options_and_ranks(among, options, shape):
    among(2, with_options, options, shape)


def nothing_at_all(group):
    model = spotweld.fuse(nn.SyncBatchNorm(3, process_group=group))
    y, _, grads, buffers = step(model, torch.zeros(0, 3, 2, 2), torch.zeros(0, 3, 2, 2))
    assert y.shape == (0, 3, 2, 2) and not grads["weight"].any()
    assert not buffers["running_mean"].any() and (buffers["running_var"] == 1).all()


def test_batches_that_are_all_empty_leave_the_statistics(among):
    among(2, nothing_at_all)


def averaged(group):
    model, reference = alike(Shared(3, group, average=True), nn.BatchNorm2d(3))
    x, seed = randn(5, 3, 2, 2), randn(5, 3, 2, 2)
    want = torch.autograd.grad(reference(x), list(reference.parameters()), seed / 2)
    for fused in ((), (0,), (0, 1)):
        layer = spotweld.fuse(model) if group.rank() in fused else model
        y = layer(share(x, (1, 4), group))
        got = torch.autograd.grad(y, list(model.parameters()), share(seed, (1, 4), group))
        torch.testing.assert_close(got, want, **EXACT)


def test_averaged_gradients(among):
    among(2, averaged)


class Wasteful(nn.Module):
    def __init__(self, group):
        super().__init__()
        self.norm = Shared(3, group, track_running_stats=False)

    def forward(self, x):
        self.norm(x + x)
        return self.norm(x) + self.norm(x)


def wasteful(group):
    model, x = Wasteful(group).double(), randn(2, 3, 2, 2)
    if group.rank() == 0:
        assert len(spotweld.explain(spotweld.fuse(model), x).plans) == 1
    else:
        model(x)
    for needs_grad, backward in ((True, [6, 6]), (False, [])):
        with gathers() as lengths:
            model(x.requires_grad_(needs_grad)).sum().backward()
        assert lengths == [9, 9, 9, *backward]


def test_unused_and_repeated_norms_keep_their_collectives(among):
    among(2, wasteful)


def large_mean(group):
    x = 1e5 + torch.randn(8, 3, 8, 8)
    x[:3] += 2
    want = nn.functional.batch_norm(x.double(), None, None, training=True)
    for model in (Shared(3, group), spotweld.fuse(Shared(3, group))):
        # A float near 1e5 is a multiple of 1/128.
        torch.testing.assert_close(
            model(share(x, (3, 5), group)).double(), share(want, (3, 5), group), atol=0.03, rtol=0
        )
        torch.testing.assert_close(model.running_var, 0.9 + 0.1 * x.var((0, 2, 3)), atol=0, rtol=3e-3)


def test_a_large_mean(among):
    among(2, large_mean)


def other_modes(group):
    model, reference = alike(Shared(3, group), nn.BatchNorm2d(3))
    x = randn(5, 3, 2, 2)
    compiled = torch.compile(spotweld.fuse(model), backend="eager")
    want = share(reference(x), (2, 3), group).detach()
    torch.testing.assert_close((compiled if group.rank() else model)(share(x, (2, 3), group)), want, **EXACT)
    with torch.inference_mode():
        torch.testing.assert_close(model(share(x, (2, 3), group)), want, **EXACT)
    y = model(mine := share(x, (2, 3), group).requires_grad_())
    first = torch.autograd.grad(y, mine, mine, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(y, mine, mine), first, atol=0, rtol=0)


def test_compile_inference_mode_and_retain_graph(among):
    among(2, other_modes)


def interrupted(group):
    model, reference = blocks(group)
    x, state = randn(4, 4, 3, 3), copy.deepcopy(model.state_dict())
    broken = mock.patch.object(_ranks, "_all_gather", side_effect=RuntimeError("the link is down"))
    y = model(share(x, (2, 2), group).requires_grad_())
    with broken, pytest.raises(RuntimeError, match="the link is down"):
        y.sum().backward()
    with broken, pytest.raises(RuntimeError, match="the link is down"):
        model(share(x, (2, 2), group).requires_grad_())
    model.load_state_dict(state)
    assert_matches_whole(model, reference, x, group, (2, 2))


def test_a_plan_survives_a_failed_collective(among):
    among(2, interrupted)


def lose_a_rank(how):
    group = distributed.new_group()
    model, x = blocks(group)[0], randn(2, 4, 3, 3)
    y = model(x)
    total(y, group)
    distributed.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=1), group)
    if group.rank() == 1:
        return os._exit(1) if how == "dies" else None
    start = time.monotonic()
    with pytest.raises(RuntimeError, match=r"Connection (closed|reset)|Broken pipe|Timed out"):
        y.sum().backward()
    return time.monotonic() - start


@pytest.mark.parametrize("how", ["dies", "stalls"])
def test_a_lost_rank_gives_an_error(pair, how):
    (seconds,) = pair.run(lose_a_rank, how, dying=[1])
    assert seconds < 30


def later_world():
    model = spotweld.fuse(nn.SyncBatchNorm(3))
    with mock.patch.object(distributed.distributed_c10d._world, "_default_pg", None), gathers() as lengths:
        model(torch.randn(2, 3))
    assert not lengths
    with gathers() as lengths:
        model(torch.randn(2, 3))
    assert lengths == [9]


def test_the_default_group_counts_from_when_it_exists(pool):
    pool.run(later_world)


def aligned_groups():
    with pytest.raises(ValueError, match="must divide the world's 8 ranks, got 3"):
        _ranks.aligned_group(3)
    assert _ranks.aligned_group(4) is _ranks.aligned_group(4)
    assert _torch.timeout(_ranks.aligned_group(4)) == datetime.timedelta(seconds=120)
    return distributed.get_process_group_ranks(_ranks.aligned_group(4))


def test_aligned_groups(pool):
    assert pool.run(aligned_groups) == [[0, 1, 2, 3]] * 4 + [[4, 5, 6, 7]] * 4
    assert _ranks.aligned_group(1) is None
    with pytest.raises(RuntimeError, match="init_process_group"):
        _ranks.aligned_group(2)
    with pytest.raises(ValueError, match="positive integer, got 0"):
        _ranks.aligned_group(0)
