"""All ranks issue norms, halos and DDP's buckets in one order. A test's ranks run the function above it."""

import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from ordering import Log, assert_buckets_come_last, last_step
from splitting import EXACT, Block, Frozen, Residual, alike, randn, share
from torch import distributed, nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import spotweld
from spotweld import _ranks
from spotweld._fuse.node import FusedNode
from spotweld.apex.contrib.bottleneck import HaloExchangerSendRecv
from spotweld.apex.contrib.bottleneck.halo_exchangers import HaloPadder
from spotweld.nn import BatchNorm2d, SpatialBottleneck
from support.pool import make_group

pytestmark = pytest.mark.xdist_group("ranks")


def assert_same_gradients(model, reference):
    torch.testing.assert_close(*([weight.grad for weight in m.parameters()] for m in (model, reference)), **EXACT)


def networks(group):
    norms = functools.partial(BatchNorm2d, process_group=group), nn.BatchNorm2d
    model, reference = alike(*[nn.Sequential(Residual(4, norm), Residual(4, norm)) for norm in norms])
    return spotweld.fuse(model), reference


def odd_one_out(group, how, options):
    """It is rank 0, whose order of gradients DDP sorts the buckets by."""
    (model, reference), log, is_odd = networks(group), Log(), group.rank() == 0
    if is_odd and how == "hook":
        model[1].bn1.register_forward_hook(lambda *_: None)
    if is_odd and how == "unfused":
        spotweld.unfuse(model)
    wrapped = log.wrap(model, group, **options)
    if is_odd and how == "compiled":
        model[1].compile(backend="aot_eager")
    for _ in range(3):
        x = randn(3, 4, 3, 3)
        reference(x).sin().sum().backward()
        with log.step(), mock.patch.object(distributed, "_DEFAULT_FIRST_BUCKET_BYTES", 1):  # Dynamo wants it smallest.
            with FlopCounterMode(display=False) if is_odd and how == "mode" else contextlib.nullcontext():
                y = wrapped(share(x, (0, 3) if how == "empty" else (1, 2), group))
            (2 * y.sin().sum()).backward()
        assert_same_gradients(model, reference)
    return log


@pytest.mark.parametrize(
    ("how", "options"),
    [
        *[(how, {}) for how in ("empty", "hook", "mode", "unfused", "compiled")],
        ("empty", {"find_unused_parameters": True, "gradient_as_bucket_view": True}),
        ("empty", {"static_graph": True}),
    ],
    ids=str,
)
def test_a_rank_that_runs_in_another_way(among, how, options):
    assert_buckets_come_last(among(2, odd_one_out, how, options), ["norm"] * 12)


def one_empty_rank(group, log, model):
    for _ in range(2):
        with log.step():
            model(randn(2 * (group.rank() != 0), 4, 3, 3).requires_grad_()).sin().sum().backward()
    return log


def smaller_groups(group):
    log = Log()
    return one_empty_rank(group, log, log.wrap(networks(_ranks.aligned_group(2))[0], group))


def test_no_bucket_is_in_flight_beside_the_norms_of_another_group(pool, among):
    pool.run(make_group, 2)
    assert_buckets_come_last(among(4, smaller_groups), ["norm"] * 12)


def called_twice(group):
    log = Log()
    wrapped = log.wrap(networks(group)[0], group)
    return one_empty_rank(group, log, lambda x: wrapped(wrapped(x)))


def test_two_forwards_with_one_backward(among):
    assert_buckets_come_last(among(2, called_twice), ["norm"] * 24)


def two_wrappers(group):
    log = Log()
    wrappers = [log.wrap(block, group, name) for block, name in zip(networks(group)[0], "ab", strict=True)]
    return one_empty_rank(group, log, nn.Sequential(*wrappers))


def test_two_wrappers_in_one_backward(among):
    kinds = last_step(among(2, two_wrappers))
    assert kinds == sorted(kinds, key=["norm", "b", "a"].index) and {"a", "b"} < set(kinds)


def thawed(group):
    log = Log()
    wrapped = log.wrap(networks(group)[0], group).requires_grad_(False)
    with torch.inference_mode():
        wrapped(randn(2, 4, 3, 3))
    return one_empty_rank(group, log, wrapped.requires_grad_())


def test_parameters_that_were_frozen_in_the_first_forward(among):
    assert_buckets_come_last(among(2, thawed), ["norm"] * 12)


def in_a_thread(group):
    log, model = Log(), networks(group)[0]
    wrapped = log.wrap(spotweld.fuse(model, exclude=["1"]), group, find_unused_parameters=True)
    with (
        mock.patch("spotweld._buckets._numbers", iter([100])),  # Above those of a new thread's first nodes.
        ThreadPoolExecutor(1) as thread,
    ):
        return thread.submit(one_empty_rank, group, log, wrapped).result()


def test_a_thread_whose_first_node_is_a_plan(among):
    assert_buckets_come_last(among(2, in_a_thread), ["norm"] * 12)


class Checkpointed(nn.Sequential):
    def forward(self, x):
        for block in self:
            x = checkpoint(block, x, use_reentrant=self.reentrant)
        return x


def checkpointed(group, reentrant):
    log, model = Log(), Checkpointed(*networks(group)[0])
    model.reentrant = reentrant
    return one_empty_rank(group, log, log.wrap(model, group))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints(among, reentrant):
    kinds = last_step(among(2, checkpointed, reentrant))
    assert kinds.count("norm") == 18 and kinds.index("bucket") == (12 if reentrant else 18)


def halos(group):
    blocks = [SpatialBottleneck(4, 4, 4, frozen_norm=True, process_group=group) for _ in range(2)]
    plain = [Block(4, 4, 4, make_norm=functools.partial(Frozen, eps=1e-5)) for _ in range(2)]
    (model, reference), log = alike(nn.Sequential(*blocks), nn.Sequential(*plain)), Log()
    if group.rank() == 1:
        model[1].conv3.register_forward_hook(lambda *_: None)
    wrapped = log.wrap(model, group)
    for _ in range(2):
        reference(x := randn(2, 4, 5, 3)).sin().sum().backward()
        with log.step():
            (2 * wrapped(share(x, (2, 3), group, 2)).sin().sum()).backward()
        assert_same_gradients(model, reference)
    return log


def test_halos(among):
    assert_buckets_come_last(among(2, halos), ["halo"] * 4)


class Padded(nn.Sequential):
    def forward(self, x):
        y = self.padder(self[0](x), 1, False, True)
        self.padder.wait()
        return self[1](y)


def padded(group):
    log, model = Log(), Padded(nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 4, 3)).double()
    model.padder = HaloPadder(HaloExchangerSendRecv([0, 1], group.rank()))
    wrapped = log.wrap(spotweld.fuse(model), group)
    for _ in range(2):
        with log.step():
            wrapped(randn(2, 4, 3, 3)).sum().backward()
    return log


def test_a_padder(among):
    assert_buckets_come_last(among(2, padded), ["halo"] * 2)


def uncut(group):
    with mock.patch.object(FusedNode, "forward", autospec=True, side_effect=FusedNode.forward) as forward:
        Log().wrap(networks(group)[0], group)(randn(2, 4, 3, 3))
    return forward.call_count


def test_a_model_whose_buckets_wait_is_not_cut(among):
    assert among(2, uncut) == [1, 1]


def too_early(group):
    model = spotweld.fuse(networks(group)[0], exclude=["0"])
    loss = (wrapped := Log().wrap(model, group))(randn(2, 4, 3, 3)).sum()
    # As when a GPU's thread has nothing else to run, because the gradient is on another device.
    torch.autograd.graph.get_gradient_edge(wrapped.module[1].conv1.weight).node._set_sequence_nr(2**63)
    with pytest.raises(RuntimeError, match="got a gradient before the last norm or halo was exchanged"):
        loss.backward()


def test_a_gradient_that_reaches_ddp_early_is_an_error(among):
    among(2, too_early)
