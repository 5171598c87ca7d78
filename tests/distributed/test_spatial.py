"""`SpatialBottleneck` against plain PyTorch on the whole image. A test's ranks run the function above it."""

import copy
import functools
import os
import pickle
from unittest import mock

import pytest
import torch
from splitting import EXACT, Block, Frozen, alike, assert_matches_whole, gathers, randn, rows_after, share, total
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import spotweld
from spotweld import _ranks
from spotweld._fuse.node import FusedNode
from spotweld.nn import SpatialBottleneck

pytestmark = pytest.mark.xdist_group("ranks")


def blocks(group, stride=1, stride_in_1x1=False, frozen=False, outputs=4):
    options = {"stride_in_1x1": stride_in_1x1, "frozen_norm": frozen, "process_group": group}
    make_norm = functools.partial(Frozen, eps=1e-5) if frozen else nn.BatchNorm2d
    return alike(
        SpatialBottleneck(4, 3, outputs, stride, **options), Block(4, 3, outputs, stride, stride_in_1x1, make_norm)
    )


def split(group, heights, stride, *options):
    x = randn(2, 4, sum(heights), 5)
    assert_matches_whole(*blocks(group, stride, *options), x, group, heights, 2, rows_after(heights, stride))


@pytest.mark.parametrize(
    ("heights", "stride", "stride_in_1x1", "frozen"),
    [
        ((4, 1), 1, False, True),
        ((4, 4), 2, False, True),
        ((5, 4), 3, False, False),
        ((1, 3, 1, 2), 1, False, False),
        ((3, 2, 3, 1), 2, True, True),
        ((1, 2, 3, 2, 1, 4, 3, 2), 2, False, False),
    ],
    ids=str,
)
def test_slabs_match_the_whole_image(among, heights, stride, stride_in_1x1, frozen):
    among(len(heights), split, heights, stride, stride_in_1x1, frozen)


def default_group():
    model, reference = blocks(None, outputs=6)
    model = pickle.loads(pickle.dumps(copy.deepcopy(model)))
    assert_matches_whole(model, reference, randn(1, 4, 8, 2), _ranks.world(), [1] * 8, 2)


def test_a_copy_works_over_the_default_group(pool):
    pool.run(default_group)


def test_without_ranks_it_is_a_bottleneck():
    (model, reference), x = blocks(None, 2), randn(2, 4, 5, 5)
    report = spotweld.explain(model, x)
    assert len(report.plans) == 1 and not report.unfused, report
    torch.testing.assert_close(model(x), reference(x), **EXACT)


def events(group):
    model, x, log = blocks(group, 2)[0], randn(2, 4, 3, 4).requires_grad_(), []
    report = spotweld.explain(model, x, 3 * group.rank())
    assert len(report.plans) == 3 and not report.unfused, report
    spotweld.verify(model, x, 3 * group.rank())
    real_send, real_run = _ranks.send_halos, FusedNode._run

    def send(*args):
        log.append("send")
        arrive = real_send(*args)
        return lambda: log.append("wait") or arrive()

    def run(*args):
        log.append("plan")
        real_run(*args)

    with mock.patch.object(_ranks, "send_halos", send), mock.patch.object(FusedNode, "_run", run), gathers() as lengths:
        model(x, 3 * group.rank()).sum().backward()
    assert len(lengths) == 2 * 4
    return log


def test_the_interior_is_computed_while_the_halos_travel(among):
    assert among(2, events) == [["plan", "send", "plan", "wait", "plan"] * 2] * 2


def partial_gradients(group):
    (model, reference), x = blocks(group, frozen=True), randn(2, 4, 5, 3)
    want = torch.autograd.grad(reference(x).square().sum(), [reference.conv2.weight, reference.conv1.weight])
    loss = model(share(x, (2, 3), group, 2)).square().sum()
    got = [torch.autograd.grad(loss, conv.weight, retain_graph=True)[0] for conv in (model.conv2, model.conv1)]
    model.conv1.requires_grad_(False)
    got += torch.autograd.grad(model(share(x, (2, 3), group, 2)).square().sum(), model.conv2.weight)
    torch.testing.assert_close([total(grad, group) for grad in got], [*want, want[0]], **EXACT)


def test_backward_may_stop_short_of_the_halos(among):
    among(2, partial_gradients)


def habits(group):
    (model, reference), x = blocks(group, 2), randn(2, 4, 7, 4)
    model, reference = model.eval(), reference.eval()
    if group.rank() == 1:
        x, model = x.to(memory_format=torch.channels_last), model.to(memory_format=torch.channels_last)
    with torch.inference_mode():
        torch.testing.assert_close(model(share(x, (3, 4), group, 2)), share(reference(x), (2, 2), group, 2), **EXACT)
    (want,) = torch.autograd.grad(reference(x.requires_grad_()).sum(), x)
    slab = share(x.detach(), (3, 4), group, 2).requires_grad_()
    for call in (functools.partial(checkpoint, model, use_reentrant=False), torch.compile(model, backend="eager")):
        (got,) = torch.autograd.grad((call(slab) + call(slab)).sum(), slab)
        torch.testing.assert_close(got, 2 * share(want, (3, 4), group, 2), **EXACT)


def test_eval_mode_layouts_checkpointing_and_compile(among):
    among(2, habits)


def lose_a_neighbour():
    model, x = blocks(None, frozen=True)[0], randn(1, 4, 2, 2)
    y = model(x)
    total(y, _ranks.world())
    if _ranks.world().rank() == 1:
        os._exit(1)
    with pytest.raises(RuntimeError, match=r"Connection (closed|reset)|Broken pipe"):
        y.sum().backward()


def test_a_lost_neighbour_gives_an_error(pair):
    pair.run(lose_a_neighbour, dying=[1])


def in_a_model(group):
    layers = zip(blocks(group, 2), blocks(group), alike(nn.Conv2d(4, 2, 1), nn.Conv2d(4, 2, 1)), strict=True)
    model, reference = (nn.Sequential(*modules) for modules in layers)
    if group.rank() == 1:
        model[0].conv2.register_forward_hook(lambda *_: None)
    x, wrapped = randn(2, 4, 9, 4), DistributedDataParallel(spotweld.fuse(model), process_group=group)
    reference(x).square().sum().backward()
    (2 * wrapped(share(x, (3, 6), group, 2)).square().sum()).backward()
    torch.testing.assert_close(*([weight.grad for weight in m.parameters()] for m in (model, reference)), **EXACT)


def test_in_a_fused_model_under_ddp_with_a_hook_on_one_rank(among):
    among(2, in_a_model)


def bad_slabs(group):
    model = blocks(group, 2)[0]
    with pytest.raises(ValueError, match="rank 1 gets none from its 1 rows, which begin at row 3"):
        model(share(randn(1, 4, 4, 4), (3, 1), group, 2))
    with pytest.raises(ValueError, match=r"only in height, got shapes \[\[1, 4, 2, 3\], \[1, 4, 2, 4\]\]"):
        model(randn(1, 4, 2, 3 + group.rank()))
    with pytest.raises(ValueError, match="cannot begin at row -2"):
        model(randn(1, 4, 2, 3), -2)
    with pytest.raises(TypeError, match="process_group must be a group"):
        SpatialBottleneck(4, 3, 4, process_group=[0, 1])
    assert model.bn1.num_batches_tracked == 0
    assert model(randn(0, 4, 2, 4)).shape == (0, 4, 1, 2)


def test_bad_slabs(among):
    among(2, bad_slabs)


def swapped(group):
    for name, options in (
        ("conv2", {"kernel_size": 3, "padding": 2, "dilation": 2}),
        ("conv2", {"kernel_size": 3, "padding": 1, "padding_mode": "reflect"}),
        ("conv3", {"kernel_size": 3, "padding": 1}),
    ):
        block = SpatialBottleneck(4, 4, 4, process_group=group)
        setattr(block, name, nn.Conv2d(4, 4, **options))
        with pytest.raises(ValueError, match=f"{name} must stay a plain"):
            block(torch.randn(1, 4, 3, 3))


def test_a_convolution_with_another_window_is_refused(among):
    among(2, swapped)
